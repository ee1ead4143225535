#include "src/runtime/router.h"

#include <algorithm>

namespace overspill::detail {
namespace {

/// Enough bf16 tiles to keep a drive's queue full, and few enough that a fetch can get ahead.
constexpr std::size_t kTransfersPerDrive = 16;

/// A CUDA call blocks once its stream has about 1,024 entries, and the dispatcher must never block.
/// An operation takes a few entries: its waits, its work and its event.
constexpr std::size_t kMostOperationsOnAStream = 128;

/// Updates share their streams with fetches. A GPU's copy engines have no priorities, so only a
/// short queue of background work lets a fetch go first.
/// This is enough to cover the dispatcher's delay, and about a millisecond of copying.
constexpr std::size_t kMostBackgroundOnAStream = 6;

}  // namespace

Router::Router(const TaskGraph& graph, std::size_t drives, std::size_t coarseness)
    : graph_(graph),
      most_transfers_(std::max<std::size_t>(2, kTransfersPerDrive * drives / coarseness)),
      most_in_background_(std::max<std::size_t>(1, kMostBackgroundOnAStream / coarseness)) {}

void Router::offer(OpId id) {
  const TaskGraph::Task& task = graph_[id];
  if (task.lane < Lane::Collectives) state_of(task.lane).ready.emplace(task.urgency, id);
}

void Router::began(OpId id) {
  const TaskGraph::Task& task = graph_[id];
  ++state_of(task.lane).in_flight;
  if (in_background(task.urgency)) ++state_of(task.lane).in_background;
}

void Router::ended(OpId id) {
  const TaskGraph::Task& task = graph_[id];
  --state_of(task.lane).in_flight;
  if (in_background(task.urgency)) --state_of(task.lane).in_background;
}

bool Router::can_start(Lane lane) const {
  const LaneState& state = state_of(lane);
  if (state.ready.empty()) return false;
  if (lane == Lane::Disk) {
    // Work that can wait keeps the queue short, since whatever comes next has to wait for it.
    const bool can_wait = state.ready.begin()->first >= Urgency::Moments;
    return state.in_flight <
           (can_wait ? std::max<std::size_t>(2, most_transfers_ / 4) : most_transfers_);
  }
  if (lane == Lane::Host) return state.in_flight == 0;
  return state.in_flight < kMostOperationsOnAStream &&
         !(in_background(state.ready.begin()->first) && state.in_background >= most_in_background_);
}

std::optional<OpId> Router::next(Lane lane) {
  if (!can_start(lane)) return std::nullopt;
  auto& ready = state_of(lane).ready;
  return ready.extract(ready.begin()).value().second;
}

std::optional<OpId> Router::next_for_a_stream() {
  std::optional<Lane> chosen;
  const auto first_of = [&](Lane lane) { return *state_of(lane).ready.begin(); };
  for (const Lane lane : {Lane::Up, Lane::Down, Lane::Compute}) {
    if (can_start(lane) && (!chosen || first_of(lane) < first_of(*chosen))) chosen = lane;
  }
  return chosen ? next(*chosen) : std::nullopt;
}

bool Router::any_in_flight() const {
  return std::any_of(lanes_.begin(), lanes_.end(), [](auto& lane) { return lane.in_flight > 0; });
}

bool Router::any_ready() const {
  return std::any_of(lanes_.begin(), lanes_.end(), [](auto& lane) { return !lane.ready.empty(); });
}

}  // namespace overspill::detail
