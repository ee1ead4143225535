#include "src/runtime/router.h"

#include <algorithm>

namespace overspill::detail {
namespace {

/// Enough bf16 tiles to keep a drive's queue full, and few enough that a fetch can get ahead.
constexpr std::size_t kTransfersPerDrive = 16;

/// A CUDA call blocks once its stream has about 1,024 entries, and the dispatcher must never block.
/// An operation takes a few entries: its waits, its work and its event.
constexpr std::size_t kMostOperationsOnAStream = 128;

}  // namespace

void Router::offer(OpId id) {
  const TaskGraph::Task& task = graph_[id];
  if (task.lane >= Lane::Collectives) return;
  // Only the drives reorder their work. The other lanes take the oldest first.
  const bool on_disk = task.lane == Lane::Disk;
  state_of(task.lane).ready.emplace(on_disk ? std::get<Move>(task.operation).urgency : Urgency{},
                                    id);
}

bool Router::can_start(Lane lane) const {
  std::size_t room = kMostOperationsOnAStream;
  if (lane == Lane::Disk) room = kTransfersPerDrive * drives_;
  if (lane == Lane::Host) room = 1;
  return has_ready(lane) && in_flight(lane) < room;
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
