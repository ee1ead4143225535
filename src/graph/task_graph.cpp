#include "src/graph/task_graph.h"

#include <algorithm>

namespace overspill::detail {

void TaskGraph::add(OpId id, Operation operation, bool on_stream, std::span<const OpId> after,
                    std::vector<OpId>& ready) {
  Task& task = tasks_[id];
  task.lane = lane_of(operation);
  task.urgency = urgency_of(operation);
  task.bytes = bytes_of(operation);
  task.operation = std::move(operation);
  task.on_stream = on_stream;
  for (const OpId earlier_id : after) {
    const auto found = tasks_.find(earlier_id);
    if (found == tasks_.end()) continue;
    Task& earlier = found->second;
    task.after.push_back(earlier_id);
    const bool by_event = on_stream && earlier.on_stream && !in_background(task.urgency);
    if (by_event && earlier.event) continue;
    (by_event ? earlier.wait_for_queueing : earlier.wait_for_end).push_back(id);
    ++task.blockers;
  }
  if (on_stream && task.lane < Lane::Collectives) {
    unqueued_.at(static_cast<std::size_t>(task.lane)).insert(id);
  }
  if (task.blockers == 0) release(id, ready);
}

void TaskGraph::release(OpId id, std::vector<OpId>& ready) {
  Task& task = tasks_.at(id);
  const std::set<OpId>& line = unqueued_.at(static_cast<std::size_t>(task.lane));
  task.held = false;
  if (!line.empty() && *line.begin() < id) {
    for (const OpId earlier_id : task.after) {
      const auto earlier = tasks_.find(earlier_id);
      if (earlier == tasks_.end() || earlier->second.lane == task.lane) continue;
      task.held = true;
      earlier->second.held_back.push_back(id);
      return;
    }
  }
  ready.push_back(id);
}

void TaskGraph::unblock(std::vector<OpId>& waiters, std::vector<OpId>& ready) {
  for (const OpId id : waiters) {
    if (--tasks_.at(id).blockers == 0) release(id, ready);
  }
  waiters.clear();
}

void TaskGraph::queued(OpId id, offload::EventPtr event, std::vector<OpId>& ready) {
  Task& task = tasks_.at(id);
  task.event = std::move(event);
  task.place = ++queued_;
  std::set<OpId>& line = unqueued_.at(static_cast<std::size_t>(task.lane));
  line.erase(id);
  if (!line.empty() && tasks_.at(*line.begin()).held) release(*line.begin(), ready);
  unblock(task.wait_for_queueing, ready);
}

void TaskGraph::ended(OpId id, std::vector<OpId>& ready) {
  Task task = std::move(tasks_.extract(id).mapped());
  unblock(task.wait_for_end, ready);
  for (const OpId other : task.held_back) {
    if (contains(other) && tasks_.at(other).held) release(other, ready);
  }
}

std::vector<offload::EventPtr> TaskGraph::events_before(OpId id) const {
  const Task& task = tasks_.at(id);
  std::vector<offload::EventPtr> events;
  // A stream runs in order, so its latest event stands for the rest. The trainer may use several.
  std::array<const Task*, kLanes> latest{};
  for (const OpId earlier_id : task.after) {
    const auto found = tasks_.find(earlier_id);
    if (found == tasks_.end()) continue;
    const Task& earlier = found->second;
    const Task*& known = latest.at(static_cast<std::size_t>(earlier.lane));
    if (earlier.lane == Lane::Trainer) {
      events.push_back(earlier.event);
    } else if (earlier.lane != task.lane && (known == nullptr || known->place < earlier.place)) {
      known = &earlier;
    }
  }
  for (const Task* earlier : latest) {
    if (earlier != nullptr) events.push_back(earlier->event);
  }
  return events;
}

std::optional<OpId> TaskGraph::blocker(OpId id) const {
  const Task& task = tasks_.at(id);
  for (; task.known_ended < task.after.size(); ++task.known_ended) {
    if (contains(task.after[task.known_ended])) return task.after[task.known_ended];
  }
  return std::nullopt;
}

Lane TaskGraph::culprit(std::optional<OpId> id) const {
  if (tasks_.empty()) return Lane::Trainer;
  OpId root = id.value_or(tasks_.begin()->first);
  while (const std::optional<OpId> earlier = blocker(root)) root = *earlier;
  return tasks_.at(root).lane;
}

}  // namespace overspill::detail
