#pragma once

#include <set>
#include <unordered_map>

#include "offload/device.h"
#include "src/graph/operation.h"

namespace overspill::detail {

/// The unfinished operations, and what each still waits for. It has no threads and no lock.
///
/// Suppose that B depends on A. If both run on streams, B is ready once A is queued, and B's stream
/// waits for A's event. Otherwise, or if B is background work, B is ready once A has ended. So a
/// stream never waits for work that has not been submitted, and work passes from one stream to the
/// next without a wait on the host.
///
/// A stream that waits for an event blocks everything queued behind that wait. So while B would
/// have to wait for an event, it is held back behind the older operations of its lane, such as a
/// copy that is waiting for a drive.
class TaskGraph {
 public:
  struct Task {
    Operation operation;
    Lane lane = Lane::Host;
    Urgency urgency = Urgency::Normal;
    std::uint64_t bytes = 0;
    bool on_stream = false;
    std::size_t blockers = 0;
    std::vector<OpId> after;
    mutable std::size_t known_ended = 0;  ///< This many at the start of `after` have ended.
    std::vector<OpId> wait_for_queueing;
    std::vector<OpId> wait_for_end;
    std::vector<OpId> held_back;  ///< Operations held back so as not to wait for this event.
    bool held = false;
    offload::EventPtr event;  ///< Set once it is queued on a stream.
    std::uint64_t place = 0;  ///< Its place in the order of queueing.
  };

  /// Each of these appends the operations that it has made ready.
  void add(OpId id, Operation operation, bool on_stream, std::span<const OpId> after,
           std::vector<OpId>& ready);
  void queued(OpId id, offload::EventPtr event, std::vector<OpId>& ready);
  void ended(OpId id, std::vector<OpId>& ready);

  bool contains(OpId id) const { return tasks_.contains(id); }
  bool empty() const { return tasks_.empty(); }

  /// The reference lasts until the operation ends.
  const Task& operator[](OpId id) const { return tasks_.at(id); }

  /// What a ready operation's stream must wait for.
  std::vector<offload::EventPtr> events_before(OpId id) const;

  /// The oldest unfinished operation that this one waits for.
  std::optional<OpId> blocker(OpId id) const;

  /// The lane whose work holds this operation up. Without an id, any unfinished operation is used.
  Lane culprit(std::optional<OpId> id) const;

 private:
  void release(OpId id, std::vector<OpId>& ready);
  void unblock(std::vector<OpId>& waiters, std::vector<OpId>& ready);

  std::unordered_map<OpId, Task> tasks_;
  std::array<std::set<OpId>, kLanes> unqueued_;  // Only for streams that the dispatcher feeds.
  std::uint64_t queued_ = 0;
};

}  // namespace overspill::detail
