#pragma once

#include <list>

#include "offload/interrupt.h"
#include "src/comm/control.h"
#include "src/comm/peers.h"
#include "src/runtime/executor.h"

namespace overspill::detail {

/// Note [Deadlines]
/// On a GPU the trainer's thread runs ahead of the device and then blocks in CUDA, where it can
/// look at no deadline. So a thread of its own watches the executor, the communicator and the other
/// ranks. It escalates in three stages:
///
/// 1. It records the failure, which wakes a trainer that waits in the engine, and tells the ranks.
/// 2. It aborts the communicator, which frees a trainer that waits for the engine's collectives.
/// 3. If the trainer still has not come back to get the error and may be blocked, or if the abort
///    itself hangs, it prints the cause and ends the process with status 1.
class Watchdog {
 public:
  using Seconds = Executor::Seconds;

  struct Options {
    Seconds timeout{};
    Seconds grace{};  ///< From a failure to stage 3, at least.
  };

  /// Ends the process if it is not destroyed in time. It is for calls that nothing can interrupt.
  class Limit {
   public:
    Limit(Watchdog& watchdog, Seconds patience, const char* activity);
    Limit(const Limit&) = delete;
    Limit& operator=(const Limit&) = delete;
    ~Limit();

   private:
    Watchdog& watchdog_;
    std::list<std::pair<double, std::string>>::iterator entry_;
  };

  /// A job of one rank has no control channel.
  Watchdog(Control* control, const Options& options);

  /// A token that requests a stop if another rank is lost before `watch` is called.
  std::stop_token set_up_token() const { return lost_in_set_up_.get_token(); }

  /// Both must live until `stop_watching`. A job of one rank has no communicator.
  void watch(Executor& executor, Communicator* communicator);

  /// For a failure that the trainer is about to get. Tells the other ranks and aborts the
  /// communicator. Returns the failure, or the fault of another rank that lies behind it.
  std::exception_ptr report(const std::exception_ptr& failure);

  void abort_collectives();

  /// For a trainer that is ending the engine, and so is not blocked elsewhere.
  void stop_escalating();

  /// For an orderly end, after which the communicator has no errors to ask for.
  void stop_polling();

  /// After this, only a `Limit` can end the process. With `farewell`, the other ranks are told that
  /// this one is leaving.
  void stop_watching(bool farewell);

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// The first failure.
  struct Trouble {
    std::string message;
    bool from_peer = false;
    bool spoils_results = false;
    double began_at = 0;
    double noticed_at = 0;
  };

  void keep_time(const std::stop_token& stop);
  void poll_communicator(const std::stop_token& stop);
  void inspect();
  std::exception_ptr diagnose(const Executor::Health& health);
  void note_trouble(const std::exception_ptr& failure, const Executor::Health& health);
  void escalate(const Executor::Health& health);
  std::string blame(bool in_collective);

  const Options options_;
  const int rank_;
  std::stop_source lost_in_set_up_;
  const offload::InterruptWatch set_up_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  double now_ = 0;  // Stands still while the process is suspended.
  std::list<std::pair<double, std::string>> limits_;
  std::unique_ptr<Heartbeats> heartbeats_;
  Peers peers_;
  Executor* executor_ = nullptr;
  Communicator* communicator_ = nullptr;
  std::uint64_t operations_ended_ = 0;
  double progress_at_ = 0;
  double all_connected_at_ = 0;
  std::uint64_t stuck_in_ = 0;
  std::optional<Trouble> trouble_;
  bool trainer_told_ = false;

  std::jthread timekeeper_;  // Never calls the device, so it never blocks.
  std::jthread poller_;
};

/// A failure's message, and whether it blames another rank.
std::pair<std::string, bool> explain(const std::exception_ptr& failure);

}  // namespace overspill::detail
