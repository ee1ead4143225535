#include "src/graph/meter.h"

#include <algorithm>

namespace overspill::detail {
namespace {

constexpr std::size_t kMostSpans = 4'000'000;

std::size_t index_of(Lane lane) {
  return static_cast<std::size_t>(lane);
}

bool writes_disk(const Operation& operation) {
  const auto* move = std::get_if<Move>(&operation);
  return move != nullptr && move->to.tier == Tier::Nvme;
}

const char* span_label(const Operation& operation) {
  return std::visit(Overloaded{
                        [](const Move& op) {
                          if (op.from.tier == Tier::Nvme) return "read";
                          return op.to.tier == Tier::Nvme ? "write" : "copy";
                        },
                        [](const Discard&) { return "free a slot"; },
                        [](const Accumulate&) { return "accumulate"; },
                        [](const SumSquares&) { return "norm"; },
                        [](const Total&) { return "norm"; },
                        [](const Update& op) {
                          return std::array{"AdamW", "AdamW's weights", "AdamW's moments"}.at(
                              static_cast<std::size_t>(op.pass));
                        },
                        [](const Collective& op) {
                          return std::array{"all-gather", "reduce-scatter", "all-reduce"}.at(
                              static_cast<std::size_t>(op.kind));
                        },
                        [](const Visit& op) {
                          if (!op.unit)
                            return op.stream ? "activations" : "read or write the state";
                          return op.writes.empty() ? "weights" : "gradients";
                        },
                    },
                    operation);
}

}  // namespace

Activity& Activity::add(const Activity& other, double times) {
  for (const auto member :
       {&Activity::stalled, &Activity::busy, &Activity::bytes, &Activity::operations}) {
    for (std::size_t i = 0; i < kLanes; ++i) (this->*member)[i] += (other.*member)[i] * times;
  }
  for (const auto member : {&Activity::seconds, &Activity::disk_written_bytes, &Activity::fetches,
                            &Activity::drained_fetches, &Activity::steps, &Activity::forced_steps,
                            &Activity::forced_seconds, &Activity::rank_seconds}) {
    this->*member += other.*member * times;
  }
  return *this;
}

std::map<std::string, double> Activity::stalls_by_cause(double per) const {
  constexpr std::array kCauses{"disk", "update", "copies", "copies", "update", "collectives"};
  std::map<std::string, double> causes{{"ranks", rank_seconds / per}};
  for (std::size_t i = 0; i < kCauses.size(); ++i) causes[kCauses[i]] += stalled[i] / per;
  return causes;
}

std::map<std::string, double> Activity::busy_by_lane(double per) const {
  std::map<std::string, double> lanes;
  for (std::size_t i = 0; i < index_of(Lane::Trainer); ++i) lanes[kLaneNames[i]] = busy[i] / per;
  return lanes;
}

void Meter::thread_waits(std::optional<OpId> subject, double now) {
  waiting_since_ = now;
  subject_ = subject;
  update(now);
}

void Meter::thread_resumes(double now) {
  waited_since_fetch_ += now - std::exchange(waiting_since_, std::nullopt).value_or(now);
  update(now);
}

void Meter::queued(OpId id, double now) {
  started(id, now);
  for (const OpId earlier : graph_[id].after) {
    if (graph_.contains(earlier)) followers_.emplace(earlier, id);
  }
  if (graph_[id].lane == Lane::Collectives && graph_.contains(last_left_)) {
    followers_.emplace(last_left_, id);
  }
}

void Meter::visit_began(OpId id, double now) {
  queued(id, now);
  if (!graph_[id].on_stream) return;
  ahead_.emplace_back(id, left_);
  update(now);
}

void Meter::visit_left(OpId id, double now) {
  const auto& visit = std::get<Visit>(graph_[id].operation);
  last_left_ = id;
  left_ += graph_[id].on_stream ? 1 : 0;
  if (!visit.unit || !visit.writes.empty()) return;
  ++totals_.fetches;
  // A thread that only queues work runs several units ahead of its stream. If the stream has caught
  // up and the engine did not hold the thread back, the trainer has synchronised.
  const bool held_up = waited_since_fetch_ > 0.2 * (now - last_fetch_at_);
  if (graph_[id].on_stream && !held_up && !graph_.contains(last_fetches_[0])) {
    ++totals_.drained_fetches;
  }
  last_fetches_ = {last_fetches_[1], id};
  last_fetch_at_ = now;
  waited_since_fetch_ = 0;
}

void Meter::ending(OpId id, double now) {
  const TaskGraph::Task& task = graph_[id];
  const std::size_t lane = index_of(task.lane);
  while (const auto follower = followers_.extract(id)) {
    if (graph_.contains(follower.mapped())) started(follower.mapped(), now);
  }
  if (graph_.blocker(id)) started(id, now);  // Its end was noticed before that of an earlier one.
  const auto noted = starts_.extract(id);
  // An operation counts only from the end of the lane's last one. Transfers on the drives overlap,
  // and their time must not count twice.
  const double start = std::max(noted ? noted.mapped() : now, std::exchange(last_end_[lane], now));
  const std::uint64_t bytes = task.lane == Lane::Trainer ? 0 : task.bytes;
  totals_.busy[lane] += now - start;
  totals_.bytes[lane] += static_cast<double>(bytes);
  totals_.operations[lane] += bytes > 0 ? 1 : 0;
  if (writes_disk(task.operation)) totals_.disk_written_bytes += static_cast<double>(bytes);
  const auto* visit = std::get_if<Visit>(&task.operation);
  if (visit != nullptr && task.on_stream) ++passed_;
  if (!spans_) return;
  keep({task.lane, start, now, span_label(task.operation), bytes,
        visit != nullptr ? visit->unit : std::nullopt});
}

std::optional<Lane> Meter::culprit() {
  for (; !ahead_.empty() && ahead_.front().second <= passed_; ahead_.pop_front()) {
    const OpId id = ahead_.front().first;
    if (graph_.contains(id) && graph_.blocker(id)) return graph_.culprit(id);
  }
  const bool waits = waiting_since_ && (!subject_ || graph_.contains(*subject_));
  return waits && passed_ == left_ ? std::optional(graph_.culprit(subject_)) : std::nullopt;
}

void Meter::update(double now) {
  const std::optional<Lane> lane = culprit();
  if (lane == stalled_on_) return;
  if (stalled_on_) {
    totals_.stalled[index_of(*stalled_on_)] += now - stalled_since_;
    keep({*stalled_on_, stalled_since_, now});
  }
  stalled_on_ = lane;
  stalled_since_ = now;
}

void Meter::keep(const Span& span) {
  if (spans_ && spans_->size() < kMostSpans) spans_->push_back(span);
}

Activity Meter::activity(double now) {
  Activity result = totals_;
  result.seconds = now;
  if (stalled_on_) result.stalled[index_of(*stalled_on_)] += now - stalled_since_;
  return result;
}

}  // namespace overspill::detail
