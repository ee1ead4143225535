#pragma once

#include <sys/types.h>

#include <atomic>
#include <mutex>

#include "offload/interrupt.h"
#include "src/calls/checkpoint_access.h"
#include "src/calls/gradient_access.h"
#include "src/calls/whole_arrays.h"
#include "src/checkpoint/save_and_load.h"
#include "src/engine/platform.h"
#include "src/runtime/executor.h"
#include "src/trace/journal.h"

namespace overspill::detail {

/// The parts of an engine that is open. Each is built on those before it.
struct OpenEngine {
  OpenEngine(ModelSpec model, const Config& config, const World& world, Backends backends,
             Control* control, Agreement& agreement, Watchdog& watchdog);

  Stats stats();
  Activity activity();

  Control* control;
  WarningHandler warn;
  FileIo checkpoint_io;
  Layout layout;
  Platform platform;
  Executor executor;
  Schedules schedules;
  Steps steps;
  Passes passes;
  StateAccess state;
  GradientAccess gradients;
  WholeArrays whole_arrays;
  CheckpointAccess checkpoints;
  Journal journal;
  Activity unloaded_at;             ///< Time without weights belongs to the load that ends it.
  std::size_t gradient_ticket = 0;  ///< That of the open lease on gradients.
};

/// Runs an engine's calls one at a time, keeps its first failure, and closes it.
class Session {
 public:
  Session(ModelSpec model, Config config, const World& world, Backends backends);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Runs a call of the trainer. An error ends the job, here and on the other ranks, unless it
  /// refuses the call before anything has changed.
  template <typename Call>
  auto run(const Call& call) {
    const Turn turn(*this);
    OpenEngine& engine = open();
    try {
      engine.executor.check();
      return call(engine);
    } catch (const RecoverableError& recoverable) {
      std::rethrow_exception(recoverable.error);
    } catch (const ConfigError&) {
      throw;
    } catch (const UsageError&) {
      throw;
    } catch (const NonFiniteError&) {
      throw;
    } catch (...) {
      fail(std::current_exception());
    }
  }

  /// Runs a call that also works after a failure. After the end it does nothing.
  void run_if_open(const std::function<void(OpenEngine&)>& call);

  /// The same for leases, which come back in destructors. From a callback of the engine, the call
  /// is put off until the engine's own call returns.
  void give_back(const std::function<void(OpenEngine&)>& call) noexcept;

  /// Ends the job from within `run`, and throws the failure or the one that caused it.
  [[noreturn]] void fail(std::exception_ptr failure);

  void close();
  void abort(const std::string& cause);
  Stats stats();
  const Plan& plan() const { return plan_; }
  int rank() const { return rank_; }

 private:
  /// These are on the heap, so that they can be leaked where freeing them would be unsafe.
  struct Parts {
    std::unique_ptr<Control> control;
    std::unique_ptr<Agreement> agreement;
    std::unique_ptr<OpenEngine> engine;
  };

  /// Holds the lock, or throws where waiting for it could never end.
  class Turn {
   public:
    explicit Turn(Session& session);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Session& session_;
    offload::InterruptibleCall call_;
  };

  OpenEngine& open();
  std::exception_ptr end_job(const std::exception_ptr& failure);
  void shut_down(bool farewell = true) noexcept;

  const pid_t owner_;
  const int rank_;
  const Executor::Seconds timeout_;
  const Executor::Seconds grace_;
  Plan plan_;

  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::vector<std::function<void(OpenEngine&)>> put_off_;
  std::unique_ptr<Parts> parts_;
  std::unique_ptr<Watchdog> watchdog_;
  std::exception_ptr failure_;
  Stats last_stats_;
};

}  // namespace overspill::detail
