#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>

#include "src/graph/task_graph.h"

namespace overspill::detail {

using ByLane = std::array<double, kLanes>;

inline constexpr std::array<const char*, kLanes> kLaneNames{
    "disk", "host update", "copies up", "copies down", "device update", "collectives", "trainer"};

/// Totals since the start. The difference of two describes the time between them.
struct Activity {
  double seconds = 0;
  ByLane stalled{};  ///< The trainer's compute stood still, waiting for this lane.
  ByLane busy{};
  ByLane bytes{};
  ByLane operations{};
  double disk_written_bytes = 0;
  double fetches = 0;
  double drained_fetches = 0;  ///< Given back by a trainer that had let its stream run dry.
  double steps = 0;
  double forced_steps = 0;  ///< In which the trainer asked to wait for pending work.
  double forced_seconds = 0;
  double rank_seconds = 0;

  Activity& add(const Activity& other, double times);

  /// Both return their seconds divided by `per`.
  std::map<std::string, double> stalls_by_cause(double per = 1) const;
  std::map<std::string, double> busy_by_lane(double per) const;
};

/// Work on a lane, or with no label a stall for that lane.
struct Span {
  Lane lane = Lane::Host;
  double start = 0;
  double end = 0;
  const char* label = nullptr;
  std::uint64_t bytes = 0;
  std::optional<std::size_t> unit;
};

/// Keeps the accounts of whatever runs a task graph, on a real clock or a virtual one.
///
/// Note [What a stall is]
/// On a GPU the trainer's thread runs ahead, so its waiting says little. Compute stands still when
/// its stream has reached a visit that cannot begin, or has run dry while the thread waits.
class Meter {
 public:
  explicit Meter(const TaskGraph& graph) : graph_(graph) {}

  /// With no subject, the thread waits for everything.
  void thread_waits(std::optional<OpId> subject, double now);
  void thread_resumes(double now);

  void visit_began(OpId id, double now);
  void visit_left(OpId id, double now);

  void started(OpId id, double now) { starts_[id] = now; }

  /// Work on a stream is taken to start when the last thing that it waits for ends.
  void queued(OpId id, double now);

  /// Call `ending` while the operation is still in the graph, and `update` once it is not.
  void ending(OpId id, double now);
  void update(double now);

  Activity activity(double now);

  void start_trace() { spans_.emplace(); }
  std::optional<std::vector<Span>> stop_trace() { return std::exchange(spans_, std::nullopt); }

 private:
  std::optional<Lane> culprit();
  void keep(const Span& span);

  const TaskGraph& graph_;
  Activity totals_;
  std::unordered_map<OpId, double> starts_;
  std::unordered_multimap<OpId, OpId> followers_;
  ByLane last_end_{};
  std::optional<std::vector<Span>> spans_;

  std::optional<Lane> stalled_on_;
  double stalled_since_ = 0;
  std::optional<double> waiting_since_;
  std::optional<OpId> subject_;

  // Visits on streams, each with the number of visits that the trainer had ended when it began.
  std::deque<std::pair<OpId, std::uint64_t>> ahead_;
  OpId last_left_ = 0;
  std::uint64_t left_ = 0;
  std::uint64_t passed_ = 0;

  std::array<OpId, 2> last_fetches_{};
  double last_fetch_at_ = 0;
  double waited_since_fetch_ = 0;
};

}  // namespace overspill::detail
