#include "src/runtime/virtual_clock.h"

#include <algorithm>
#include <limits>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

constexpr double kLaunchSeconds = 10e-6;
constexpr double kCoresOfACopy = 0.25;

struct NoEvent final : offload::Event {
  void synchronize() override {}
};

}  // namespace

VirtualClock::VirtualClock(const Machine& machine, int ranks)
    : machine_(machine), ranks_(ranks), event_(std::make_shared<NoEvent>()) {}

VirtualClock::Cost VirtualClock::on_device(double seconds) const {
  return {seconds, 0, on_gpu() ? 0.0 : 1.0};
}

VirtualClock::Cost VirtualClock::cost_of(const TaskGraph::Task& task) const {
  const auto bytes = static_cast<double>(bytes_of(task.operation));
  const double in_host_memory = bytes * ranks_ / machine_.host_bandwidth;
  const auto through_host = [&](double seconds, double cores) {
    return Cost{seconds + kLaunchSeconds, in_host_memory / (seconds + kLaunchSeconds), cores};
  };
  static const auto kAdamBytes = static_cast<double>(update_traffic(DType::BFloat16));
  const double adam = bytes / kAdamBytes * ranks_ / machine_.adam_parameters_per_second;
  const double arithmetic = std::holds_alternative<Update>(task.operation) ? adam : in_host_memory;
  switch (task.lane) {
    case Lane::Disk: {
      const bool reads = std::get<Move>(task.operation).from.tier == Tier::Nvme;
      return through_host(bytes * ranks_ / (reads ? machine_.nvme_read : machine_.nvme_write), 0);
    }
    case Lane::Host:
      return through_host(arithmetic, 1);
    case Lane::Up:
    case Lane::Down:
      return through_host(bytes / machine_.pcie_bandwidth, on_gpu() ? 0 : kCoresOfACopy);
    case Lane::Compute:
      return on_device(kLaunchSeconds +
                       (on_gpu() ? bytes / machine_.device_bandwidth : arithmetic));
    default:
      return on_device(kLaunchSeconds + bytes * (ranks_ - 1) / ranks_ / machine_.fabric_bandwidth);
  }
}

void VirtualClock::enqueue(OpId id, std::uint64_t trainer_items) {
  router_.began(graph_[id].lane);
  queue(graph_[id].lane).push_back({cost_of(graph_[id]), id, id, {}, trainer_items});
  if (graph_[id].on_stream) graph_.queued(id, event_, ready_);
}

void VirtualClock::enqueue_for_trainer(const Item& item) {
  queue(Lane::Trainer).push_back(item);
  ++trainer_items_;
  while (!on_gpu() && !queue(Lane::Trainer).empty()) advance();
}

void VirtualClock::route() {
  for (;;) {
    for (const OpId id : ready_) router_.offer(id);
    ready_.clear();
    std::optional<OpId> id = router_.next_for_a_stream();
    if (!id) id = router_.next(Lane::Disk);
    if (!id) id = router_.next(Lane::Host);
    if (!id) return;
    enqueue(*id);
  }
}

bool VirtualClock::can_run(const Item& item) const {
  return !(item.begins && graph_.blocker(*item.begins)) &&
         !(item.follows && graph_.contains(*item.follows)) &&
         trainer_items_ - queues_.back().size() >= item.trainer_items;
}

void VirtualClock::end(OpId id) {
  router_.ended(graph_[id].lane);
  meter_.ending(id, now_);
  graph_.ended(id, ready_);
  meter_.update(now_);
}

/// Goes on to the next end of an item. False if nothing can run.
bool VirtualClock::advance() {
  std::array<double, kLanes> speeds{};
  Cost demand;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    if (queues_[lane].empty() || !can_run(queues_[lane].front())) continue;
    Item& item = queues_[lane].front();
    if (item.begins) meter_.started(*std::exchange(item.begins, std::nullopt), now_);
    speeds[lane] = 1;
    demand.host_bandwidth += item.cost.host_bandwidth;
    demand.cores += item.cost.cores;
  }
  std::optional<std::size_t> first;
  double soonest = std::numeric_limits<double>::max();
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    if (speeds[lane] == 0) continue;
    const Cost& cost = queues_[lane].front().cost;
    speeds[lane] /= std::max({1.0, cost.host_bandwidth > 0 ? demand.host_bandwidth : 0,
                              cost.cores > 0 ? demand.cores : 0});
    if (cost.seconds / speeds[lane] >= soonest) continue;
    soonest = cost.seconds / speeds[lane];
    first = lane;
  }
  if (!first) return false;
  now_ += soonest;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    if (speeds[lane] == 0) continue;
    double& left = queues_[lane].front().cost.seconds;
    left = std::max(0.0, left - soonest * speeds[lane]);
  }
  const std::optional<OpId> ended = queues_[*first].front().ends;
  queues_[*first].pop_front();
  if (ended) end(*ended);
  route();
  return true;
}

void VirtualClock::wait_until(std::optional<OpId> subject, const std::function<bool()>& done) {
  meter_.thread_waits(subject, now_);
  while (!done()) {
    if (!advance()) throw Error("Internal error: the replayed schedule is stuck.");
  }
  meter_.thread_resumes(now_);
}

void VirtualClock::add(OpId id, Operation operation, std::span<const OpId> after) {
  const Lane lane = lane_of(operation);
  const auto* visit = std::get_if<Visit>(&operation);
  const bool on_stream = visit != nullptr ? visit->stream && on_gpu() : lane >= Lane::Up;
  graph_.add(id, std::move(operation), on_stream, after, ready_);
  route();
  if (lane < Lane::Collectives) return;
  wait_until(id, [&] { return graph_[id].blockers == 0; });
  if (lane == Lane::Collectives) {
    last_collective_ = id;
    enqueue(id, trainer_items_);
    return route();
  }
  meter_.visit_began(id, now_);
  if (on_stream) enqueue_for_trainer({.begins = id});
}

void VirtualClock::leave(OpId visit) noexcept {
  router_.began(Lane::Trainer);
  meter_.visit_left(visit, now_);
  if (graph_[visit].on_stream) {
    enqueue_for_trainer({.ends = visit});
    graph_.queued(visit, event_, ready_);
  } else {
    end(visit);
  }
  route();
}

void VirtualClock::fence(Stream) {
  if (!last_collective_ || finished(*last_collective_)) return;
  if (on_gpu()) return enqueue_for_trainer({.follows = last_collective_});
  wait_until(last_collective_, [&] { return finished(*last_collective_); });
}

void VirtualClock::drain() {
  wait_until(std::nullopt, [&] { return graph_.empty(); });
}

std::span<std::byte> VirtualClock::memory(const Region& region) {
  // Only the norm is ever looked at.
  zeros_.resize(region.tier == Tier::Host ? region.bytes : 0);
  return zeros_;
}

void VirtualClock::pack(std::vector<kernels::Accumulation> pieces, Stream) {
  double bytes = 0;
  for (const kernels::Accumulation& piece : pieces) {
    bytes +=
        static_cast<double>(piece.count * (size_of(piece.sum_dtype) + size_of(piece.addend_dtype)));
  }
  const double rate = on_gpu() ? machine_.device_bandwidth : machine_.host_bandwidth / ranks_;
  enqueue_for_trainer({on_device(bytes / rate)});
}

double VirtualClock::compute_seconds(double flops) const {
  return flops / (machine_.device_tflops * 1e12) * (on_gpu() ? 1 : ranks_);
}

void VirtualClock::compute(double flops) {
  enqueue_for_trainer({on_device(compute_seconds(flops))});
}

void VirtualClock::await_compute() {
  while (!queue(Lane::Trainer).empty() && advance()) {
  }
}

}  // namespace overspill::detail
