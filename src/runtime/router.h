#pragma once

#include <set>

#include "src/graph/task_graph.h"

namespace overspill::detail {

/// Decides which of the ready operations each lane starts next, and how many it has in flight. The
/// executor and the virtual clock both ask it, so a prediction follows the rules of a real run. It
/// has no threads and no lock.
class Router {
 public:
  /// A replay may let each tile stand for several real ones, which is its `coarseness`.
  Router(const TaskGraph& graph, std::size_t drives, std::size_t coarseness = 1);

  /// Takes an operation that has become ready. Collectives and visits are not kept, since the
  /// trainer's thread starts those itself. That keeps them in order with its own collectives.
  void offer(OpId id);

  /// The next operation of the drives or the host, if that lane has room for one.
  std::optional<OpId> next(Lane lane);

  /// The most urgent operation among the streams that have room.
  std::optional<OpId> next_for_a_stream();

  /// Every operation is in flight between these two calls, whoever starts it.
  void began(OpId id);
  void ended(OpId id);

  std::size_t in_flight(Lane lane) const { return state_of(lane).in_flight; }
  bool has_ready(Lane lane) const { return !state_of(lane).ready.empty(); }
  bool any_in_flight() const;
  bool any_ready() const;

 private:
  struct LaneState {
    std::set<std::pair<Urgency, OpId>> ready;
    std::size_t in_flight = 0;
    std::size_t in_background = 0;  ///< Of those.
  };

  LaneState& state_of(Lane lane) { return lanes_.at(static_cast<std::size_t>(lane)); }
  const LaneState& state_of(Lane lane) const { return lanes_.at(static_cast<std::size_t>(lane)); }
  bool can_start(Lane lane) const;

  const TaskGraph& graph_;
  std::size_t most_transfers_;
  std::size_t most_in_background_;
  std::array<LaneState, kLanes> lanes_;
};

}  // namespace overspill::detail
