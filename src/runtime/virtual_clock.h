#pragma once

#include <deque>

#include "src/graph/meter.h"
#include "src/runtime/cost_model.h"
#include "src/runtime/router.h"

namespace overspill::detail {

/// Runs one rank's schedule by the executor's rules, but only counts the time. Each lane and each
/// drive works through a queue. Those that overdraw a shared resource slow down in proportion.
class VirtualClock final : public Runtime {
 public:
  VirtualClock(const CostModel& costs, std::size_t drives, std::size_t coarseness);

  void add(OpId id, Operation operation, std::span<const OpId> after) override;
  void leave(OpId visit) noexcept override;
  bool finished(OpId id) override { return !graph_.contains(id); }
  void fence(Stream stream) override;
  void drain() override;
  void check() override {}
  std::span<std::byte> memory(const Region& region) override;
  void pack(std::vector<kernels::Accumulation> pieces, Stream stream) override;

  /// The trainer's own work, on its stream and on its thread.
  void compute(double flops, double bytes) { enqueue_for_trainer({costs_.compute(flops, bytes)}); }
  void copy(std::uint64_t bytes) {
    enqueue_for_trainer({costs_.arithmetic(Tier::Device, 2 * static_cast<double>(bytes))});
  }
  void spend(double seconds);

  /// The trainer's thread waits for its own stream, outside the engine.
  void await_compute();

  /// The bytes that the second passes of updates have yet to move.
  std::uint64_t moment_bytes() const { return moment_bytes_; }
  void await_moments(std::uint64_t bytes_left);

  const CostModel& costs() const { return costs_; }
  Activity activity() { return meter_.activity(now_); }

 private:
  /// An entry in a lane's queue.
  struct Item {
    Cost cost;
    std::optional<OpId> begins;  ///< It waits for what this operation waits for.
    std::optional<OpId> ends;
    std::optional<OpId> follows;
    std::uint64_t trainer_items = 0;  ///< That must be done first.
  };

  // After the lanes' queues come the thread's, the checksums', and then each drive's.
  static constexpr std::size_t kThreadQueue = kLanes;
  static constexpr std::size_t kChecksumQueue = kLanes + 1;
  static constexpr std::size_t kFirstDriveQueue = kLanes + 2;

  std::deque<Item>& queue(Lane lane) { return queues_.at(static_cast<std::size_t>(lane)); }
  void enqueue_transfer(OpId id);
  void enqueue(OpId id, std::uint64_t trainer_items = 0);
  void enqueue_for_trainer(const Item& item);
  void route();
  bool can_run(const Item& item) const;
  void end(OpId id);
  void finish_first_of(std::size_t queue);
  bool advance();
  void must_advance();
  void wait_until(std::optional<OpId> subject, const std::function<bool()>& done);

  CostModel costs_;
  double now_ = 0;
  TaskGraph graph_;
  Meter meter_{graph_};
  offload::EventPtr event_;
  std::vector<OpId> ready_;
  Router router_;
  std::vector<std::deque<Item>> queues_;
  std::vector<double> speeds_;                     // By queue.
  std::unordered_map<OpId, int> parts_left_;       // By transfer.
  std::deque<std::pair<double, OpId>> returning_;  // Transfers that only their latency holds up.
  ByTier<int> transfers_to_;                       // Of those in flight.
  std::uint64_t moment_bytes_ = 0;
  double unspent_seconds_ = 0;  // Of the thread, for scheduling.
  std::uint64_t trainer_items_ = 0;
  std::optional<OpId> last_collective_;
  std::vector<std::byte> zeros_;
};

}  // namespace overspill::detail
