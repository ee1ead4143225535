#include "src/runtime/virtual_clock.h"

#include <algorithm>
#include <limits>

#include "nvme/striped_store.h"
#include "overspill/error.h"

namespace overspill::detail {
namespace {

/// The time that scheduling takes is charged to the trainer's thread in lumps of this size, which
/// saves most of the clock's events.
constexpr double kLumpSeconds = 200e-6;

/// Work that comes first never starves the rest completely.
constexpr double kMostPreempted = 0.9;

struct NoEvent final : offload::Event {
  void synchronize() override {}
};

}  // namespace

// A coarse tile covers every drive equally, so one queue stands for them all.
VirtualClock::VirtualClock(const CostModel& costs, std::size_t drives, std::size_t coarseness)
    : costs_(costs),
      event_(std::make_shared<NoEvent>()),
      router_(graph_, drives, coarseness),
      queues_(kFirstDriveQueue + (coarseness > 1 ? 1 : drives)),
      speeds_(queues_.size()) {}

void VirtualClock::enqueue_transfer(OpId id) {
  constexpr std::uint64_t kStripe = nvme::StripedStore::kStripeBytes;
  const Move& move = std::get<Move>(graph_[id].operation);
  const Region& stored = move.from.tier == Tier::Nvme ? move.from : move.to;
  const std::size_t drives = queues_.size() - kFirstDriveQueue;
  const bool mixed = transfers_to_[move.from.tier] > 0;
  ++transfers_to_[move.to.tier];
  for (std::size_t drive = 0; drive < drives; ++drive) {
    const auto bytes_before = [&](std::uint64_t offset) {
      const std::uint64_t row = kStripe * drives;
      return offset / row * kStripe +
             std::clamp(offset % row, drive * kStripe, (drive + 1) * kStripe);
    };
    const std::uint64_t bytes =
        bytes_before(stored.offset + stored.bytes) - bytes_before(stored.offset);
    if (bytes == 0) continue;
    queues_[kFirstDriveQueue + drive].push_back(
        {.cost = costs_.on_drive(graph_[id], bytes, drives, mixed), .ends = id});
    ++parts_left_[id];
  }
  queues_[kChecksumQueue].push_back(
      {.cost = costs_.checksums(static_cast<double>(graph_[id].bytes)), .ends = id});
  ++parts_left_[id];
  meter_.started(id, now_);
}

void VirtualClock::enqueue(OpId id, std::uint64_t trainer_items) {
  const TaskGraph::Task& task = graph_[id];
  router_.began(id);
  if (task.lane == Lane::Disk) return enqueue_transfer(id);
  queue(task.lane).push_back({costs_.of(task), id, id, {}, trainer_items});
  if (task.on_stream) graph_.queued(id, event_, ready_);
}

void VirtualClock::enqueue_for_trainer(const Item& item) {
  queue(Lane::Trainer).push_back(item);
  ++trainer_items_;
  while (!costs_.on_gpu() && !queue(Lane::Trainer).empty()) must_advance();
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
         trainer_items_ - queues_[static_cast<std::size_t>(Lane::Trainer)].size() >=
             item.trainer_items;
}

void VirtualClock::end(OpId id) {
  router_.ended(id);
  if (graph_[id].urgency == Urgency::Moments) moment_bytes_ -= graph_[id].bytes;
  meter_.ending(id, now_);
  graph_.ended(id, ready_);
  meter_.update(now_);
}

void VirtualClock::finish_first_of(std::size_t queue) {
  const std::optional<OpId> id = queues_[queue].front().ends;
  queues_[queue].pop_front();
  if (!id) return;
  if (queue < kChecksumQueue) return end(*id);
  if (--parts_left_[*id] > 0) return;
  parts_left_.erase(*id);
  --transfers_to_[std::get<Move>(graph_[*id].operation).to.tier];
  returning_.emplace_back(now_ + costs_.drive_latency(), *id);
}

/// Goes on to the next end of an item or of a latency. False if nothing can run.
bool VirtualClock::advance() {
  Shares demand{};
  Shares preempted{};
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    speeds_[i] = !queues_[i].empty() && can_run(queues_[i].front()) ? 1 : 0;
    if (speeds_[i] == 0) continue;
    Item& item = queues_[i].front();
    if (item.begins) meter_.started(*std::exchange(item.begins, std::nullopt), now_);
    for (std::size_t resource = 0; resource < kResources; ++resource) {
      demand[resource] += item.cost.shares[resource];
      preempted[resource] += item.cost.preempts[resource];
    }
  }
  for (std::size_t resource = 0; resource < kResources; ++resource) {
    demand[resource] /= 1 - std::min(preempted[resource], kMostPreempted);
  }
  std::optional<std::size_t> first;
  double soonest = returning_.empty() ? std::numeric_limits<double>::max()
                                      : std::max(0.0, returning_.front().first - now_);
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    if (speeds_[i] == 0) continue;
    const Cost& cost = queues_[i].front().cost;
    double slowdown = 1;
    for (std::size_t resource = 0; resource < kResources; ++resource) {
      if (cost.shares[resource] > 0) slowdown = std::max(slowdown, demand[resource]);
    }
    speeds_[i] /= slowdown;
    if (cost.seconds / speeds_[i] >= soonest) continue;
    soonest = cost.seconds / speeds_[i];
    first = i;
  }
  if (!first && returning_.empty()) return false;
  now_ += soonest;
  for (std::size_t i = 0; i < queues_.size(); ++i) {
    if (speeds_[i] == 0) continue;
    double& left = queues_[i].front().cost.seconds;
    left = std::max(0.0, left - soonest * speeds_[i]);
  }
  if (first) {
    finish_first_of(*first);
  } else {
    end(returning_.front().second);
    returning_.pop_front();
  }
  route();
  return true;
}

void VirtualClock::must_advance() {
  if (!advance()) throw Error("Internal error: the replayed schedule is stuck.");
}

void VirtualClock::spend(double seconds) {
  queues_[kThreadQueue].push_back({costs_.on_thread(seconds + std::exchange(unspent_seconds_, 0))});
  while (!queues_[kThreadQueue].empty()) must_advance();
}

void VirtualClock::wait_until(std::optional<OpId> subject, const std::function<bool()>& done) {
  meter_.thread_waits(subject, now_);
  while (!done()) must_advance();
  meter_.thread_resumes(now_);
}

void VirtualClock::add(OpId id, Operation operation, std::span<const OpId> after) {
  const Lane lane = lane_of(operation);
  const auto* visit = std::get_if<Visit>(&operation);
  const bool on_stream = visit != nullptr ? visit->stream && costs_.on_gpu() : lane >= Lane::Up;
  if (unspent_seconds_ > kLumpSeconds) spend(0);
  graph_.add(id, std::move(operation), on_stream, after, ready_);
  unspent_seconds_ += costs_.scheduling_seconds(graph_[id]);
  if (graph_[id].urgency == Urgency::Moments) moment_bytes_ += graph_[id].bytes;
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
  router_.began(visit);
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
  if (costs_.on_gpu()) return enqueue_for_trainer({.follows = last_collective_});
  wait_until(last_collective_, [&] { return finished(*last_collective_); });
}

void VirtualClock::drain() {
  wait_until(std::nullopt, [&] { return graph_.empty(); });
}

std::span<std::byte> VirtualClock::memory(const Region& region) {
  // A replay reads memory only for the gradient norm, and zeros do for that.
  zeros_.resize(region.tier == Tier::Host ? region.bytes : 0);
  return zeros_;
}

void VirtualClock::pack(std::vector<kernels::Accumulation> pieces, Stream) {
  double bytes = 0;
  for (const kernels::Accumulation& piece : pieces) {
    const std::size_t of_sum = size_of(piece.sum_dtype) * (piece.keep == 0 ? 1 : 2);
    bytes += static_cast<double>(piece.count * (of_sum + size_of(piece.addend_dtype)));
  }
  enqueue_for_trainer({costs_.arithmetic(Tier::Device, bytes)});
}

void VirtualClock::await_moments(std::uint64_t bytes_left) {
  while (moment_bytes_ > bytes_left && advance()) {
  }
}

void VirtualClock::await_compute() {
  while (!queue(Lane::Trainer).empty() && advance()) {
  }
}

}  // namespace overspill::detail
