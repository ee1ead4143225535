#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "src/engine/performer.h"
#include "src/trace/meter.h"

namespace overspill::detail {

/// Runs each operation on its lane as soon as the graph allows. One thread starts disk transfers
/// and queues device work, one does the host's arithmetic, and one for each stream watches its
/// events. Collectives and visits are the trainer's own.
///
/// The first failure stops all new work, wakes the trainer, and is thrown by every later call.
class Executor final : public Runtime {
 public:
  using Seconds = std::chrono::duration<double>;

  struct Options {
    Seconds timeout{};
    std::vector<int> cores;
    std::chrono::microseconds stream_delay{};  ///< Before each operation, to show missing waits.
  };

  Executor(const Hardware& hardware, Options options);

  /// Only after `stop` has returned true.
  ~Executor() override;

  void add(OpId id, Operation operation, std::span<const OpId> after) override;
  void leave(OpId visit) noexcept override;
  bool finished(OpId id) override;
  void fence(Stream stream) override;
  void drain() override;
  std::span<std::byte> memory(const Region& region) override {
    return hardware_.tiers.memory(region);
  }
  void pack(std::vector<kernels::Accumulation> pieces, Stream stream) override {
    performer_.pack(std::move(pieces), stream);
  }

  void fail(std::exception_ptr failure);
  void check();

  /// Starts nothing more. False if running work has not ended within `patience`, in which case
  /// hardware may still write to the pools, and they must never be freed.
  bool stop(Seconds patience);

  std::uint64_t collective_bytes() const { return performer_.collective_bytes(); }
  Activity activity();
  void start_trace();
  std::optional<std::vector<Span>> stop_trace();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct StreamLane {
    std::optional<offload::OwnedStream> stream;  // The trainer's lane has none of its own.
    std::deque<OpId> watched;
    std::condition_variable wake;
  };

  StreamLane& stream_lane(Lane lane);
  Stream stream_of(Lane lane);
  double now() const { return Seconds(std::chrono::steady_clock::now() - born_).count(); }
  bool halted() const { return stopping_ || failure_; }
  bool idle() const {
    return running_ == 0 && for_disk_.empty() && for_streams_.empty() && for_host_.empty();
  }

  void route(const std::vector<OpId>& ready);
  void note_queued(OpId id, offload::EventPtr event);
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
  Performer performer_;
  const std::size_t most_transfers_;
  const std::chrono::steady_clock::time_point born_ = std::chrono::steady_clock::now();

  std::mutex mutex_;
  TaskGraph graph_;
  Meter meter_{graph_};
  std::set<std::pair<Urgency, OpId>> for_disk_;
  std::set<OpId> for_streams_;
  std::set<OpId> for_host_;
  std::array<StreamLane, kLanes - static_cast<std::size_t>(Lane::Up)> stream_lanes_;
  std::size_t transfers_ = 0;
  std::size_t running_ = 0;  // Taken up by a lane and not yet ended. Open visits do not count.
  std::uint64_t progress_ = 0;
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
