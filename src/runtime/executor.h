#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "src/graph/meter.h"
#include "src/runtime/operation_runner.h"
#include "src/runtime/router.h"

namespace overspill::detail {

/// Runs each operation on its lane as soon as the graph allows. One thread starts disk transfers
/// and queues device work, one does the host's arithmetic, and one for each stream watches its
/// events. Collectives and visits are the trainer's own.
///
/// The first failure stops all new work, wakes the trainer, and is thrown by every later call.
/// Waits have no deadline here: the watchdog ends them with a failure, and so does an interrupt.
class Executor final : public Runtime {
 public:
  using Seconds = std::chrono::duration<double>;

  struct Options {
    std::vector<int> cores;
    std::chrono::microseconds stream_delay{};  ///< Before each operation, to show missing waits.
  };

  /// What the watchdog looks at.
  struct Health {
    std::uint64_t operations_ended = 0;
    std::optional<Lane> waits_for;  ///< The lane to blame if no operation ends. None if idle.
    bool device_busy = false;
    bool collectives_pending = false;
    std::uint64_t collectives_started = 0;
    std::exception_ptr failure;
  };

  Executor(const Hardware& hardware, Options options);

  /// Only after `stop` has returned true.
  ~Executor() override;

  void add(OpId id, Operation operation, std::span<const OpId> after) override;
  void leave(OpId visit) noexcept override;
  bool finished(OpId id) override;
  void fence(Stream stream) override;
  void drain() override;
  void check() override;
  std::span<std::byte> memory(const Region& region) override {
    return hardware_.tiers.memory(region);
  }
  void pack(std::vector<kernels::Accumulation> pieces, Stream stream) override {
    runner_.pack(std::move(pieces), stream);
  }

  /// For use during a visit: queues a copy within the device on the trainer's stream.
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
    runner_.copy(to, from, bytes, stream);
  }

  /// Returns the first failure, which may be an earlier one.
  std::exception_ptr fail(std::exception_ptr failure);
  Health health();

  /// Starts nothing more. False if running work has not ended within `patience`, in which case
  /// hardware may still write to the pools, and they must never be freed.
  bool stop(Seconds patience);

  std::uint64_t collective_bytes() const { return runner_.collective_bytes(); }
  Activity activity();
  void start_trace();
  std::optional<std::vector<Span>> stop_trace();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Watched {
    OpId id = 0;
    offload::EventPtr start;  ///< Of a collective, to tell which rank keeps the others waiting.
  };

  struct StreamLane {
    std::optional<offload::OwnedStream> stream;  // The trainer's lane has none of its own.
    std::deque<Watched> watched;
    std::condition_variable wake;
  };

  StreamLane& stream_lane(Lane lane);
  Stream stream_of(Lane lane);
  double now() const { return Seconds(std::chrono::steady_clock::now() - born_).count(); }
  bool halted() const { return stopping_ || failure_; }
  bool idle() const { return !router_.any_in_flight() && !router_.any_ready(); }

  void wake_server_of(Lane lane);
  void route(const std::vector<OpId>& ready);
  void note_queued(const Watched& queued, offload::EventPtr event);
  void note_ended(OpId id);
  void note_failure(std::exception_ptr failure);
  template <typename Work>
  bool unlocked(Lock& lock, const Work& work);
  void wait_until(Lock& lock, std::optional<OpId> subject, const std::function<bool()>& done);

  void queue_on_stream(Lock& lock, OpId id);
  void start_transfer(Lock& lock, OpId id);
  void begin_visit(Lock& lock, OpId id);
  void dispatch();
  void work_on_host();
  void watch(StreamLane& lane);

  Hardware hardware_;
  const Options options_;
  OperationRunner runner_;
  const std::chrono::steady_clock::time_point born_ = std::chrono::steady_clock::now();

  std::mutex mutex_;
  TaskGraph graph_;
  Meter meter_{graph_};
  Router router_;  // A visit is in flight only from when it is left.
  std::array<StreamLane, kLanes - static_cast<std::size_t>(Lane::Up)> stream_lanes_;
  std::uint64_t operations_ended_ = 0;
  std::uint64_t collectives_started_ = 0;
  bool in_collective_ = false;
  std::optional<OpId> last_collective_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  bool exiting_ = false;
  std::condition_variable wake_dispatcher_;
  std::condition_variable wake_host_;
  std::condition_variable wake_trainer_;

  std::vector<std::jthread> threads_;
};

}  // namespace overspill::detail
