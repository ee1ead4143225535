#pragma once

#include <deque>

#include "overspill/machine.h"
#include "src/graph/meter.h"
#include "src/runtime/router.h"

namespace overspill::detail {

/// Runs a schedule by the executor's rules, but only counts the time. It stands for one rank, whose
/// neighbours all do the same, so it has an equal part of whatever the machine's ranks share.
class VirtualClock final : public Runtime {
 public:
  VirtualClock(const Machine& machine, int ranks);

  void add(OpId id, Operation operation, std::span<const OpId> after) override;
  void leave(OpId visit) noexcept override;
  bool finished(OpId id) override { return !graph_.contains(id); }
  void fence(Stream stream) override;
  void drain() override;
  void check() override {}
  std::span<std::byte> memory(const Region& region) override;
  void pack(std::vector<kernels::Accumulation> pieces, Stream stream) override;

  /// The trainer's own work.
  void compute(double flops);
  double compute_seconds(double flops) const;

  /// The trainer's thread waits for its own stream, outside the engine.
  void await_compute();

  Activity activity() { return meter_.activity(now_); }

 private:
  /// How long something takes alone, and how much of what is shared it takes meanwhile.
  struct Cost {
    double seconds = 0;
    double host_bandwidth = 0;
    double cores = 0;
  };

  /// An entry in a lane's queue.
  struct Item {
    Cost cost;
    std::optional<OpId> begins;  ///< It waits for what this operation waits for.
    std::optional<OpId> ends;
    std::optional<OpId> follows;
    std::uint64_t trainer_items = 0;  ///< That must be done first.
  };

  std::deque<Item>& queue(Lane lane) { return queues_.at(static_cast<std::size_t>(lane)); }
  bool on_gpu() const { return machine_.gpus > 0; }
  Cost cost_of(const TaskGraph::Task& task) const;
  Cost on_device(double seconds) const;
  void enqueue(OpId id, std::uint64_t trainer_items = 0);
  void enqueue_for_trainer(const Item& item);
  void route();
  bool can_run(const Item& item) const;
  void end(OpId id);
  bool advance();
  void wait_until(std::optional<OpId> subject, const std::function<bool()>& done);

  Machine machine_;
  double ranks_;
  double now_ = 0;
  TaskGraph graph_;
  Meter meter_{graph_};
  offload::EventPtr event_;
  std::vector<OpId> ready_;
  Router router_{graph_, 1};  // All drives count as one.
  std::array<std::deque<Item>, kLanes> queues_;
  std::uint64_t trainer_items_ = 0;
  std::optional<OpId> last_collective_;
  std::vector<std::byte> zeros_;
};

}  // namespace overspill::detail
