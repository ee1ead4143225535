#include "src/runtime/executor.h"

#include <utility>

#include "kernels/host/workers.h"
#include "nvme/wake_promptly.h"
#include "offload/interrupt.h"
#include "overspill/error.h"

namespace overspill::detail {

Executor::Executor(const Hardware& hardware, Options options)
    : hardware_(hardware),
      options_(std::move(options)),
      runner_(hardware),
      router_(graph_, hardware.tiers.drives()) {
  for (const Lane lane : {Lane::Up, Lane::Down, Lane::Compute, Lane::Collectives}) {
    stream_lane(lane).stream.emplace(hardware.device);
  }
  threads_.emplace_back([this] { dispatch(); });
  threads_.emplace_back([this] { work_on_host(); });
  for (StreamLane& lane : stream_lanes_) threads_.emplace_back([this, &lane] { watch(lane); });
}

Executor::~Executor() {
  const Lock lock(mutex_);
  exiting_ = true;
  wake_dispatcher_.notify_all();
  wake_host_.notify_all();
  for (StreamLane& lane : stream_lanes_) lane.wake.notify_all();
}

Executor::StreamLane& Executor::stream_lane(Lane lane) {
  return stream_lanes_.at(static_cast<std::size_t>(lane) - static_cast<std::size_t>(Lane::Up));
}

Stream Executor::stream_of(Lane lane) {
  return stream_lane(lane).stream.value().get();
}

// Bookkeeping, with the lock held.

void Executor::wake_server_of(Lane lane) {
  if (lane >= Lane::Collectives) {
    wake_trainer_.notify_all();
  } else {
    (lane == Lane::Host ? wake_host_ : wake_dispatcher_).notify_one();
  }
}

void Executor::route(const std::vector<OpId>& ready) {
  for (const OpId id : ready) {
    router_.offer(id);
    wake_server_of(graph_[id].lane);
  }
}

void Executor::note_queued(const Watched& queued, offload::EventPtr event) {
  const OpId id = queued.id;
  StreamLane& lane = stream_lane(graph_[id].lane);
  lane.watched.push_back(queued);
  lane.wake.notify_one();
  std::vector<OpId> ready;
  graph_.queued(id, std::move(event), ready);
  route(ready);
}

void Executor::note_ended(OpId id) {
  ++operations_ended_;
  const Lane lane = graph_[id].lane;
  router_.ended(id);
  if (router_.has_ready(lane)) wake_server_of(lane);
  // After a failure the graph is left as it is, so that nothing can build on a bad result.
  if (!failure_) {
    std::vector<OpId> ready;
    const double time = now();
    meter_.ending(id, time);
    graph_.ended(id, ready);
    meter_.update(time);
    route(ready);
  }
  if (!router_.any_in_flight() || id == last_collective_) wake_trainer_.notify_all();
}

void Executor::note_failure(std::exception_ptr failure) {
  if (!failure_) failure_ = std::move(failure);
  wake_trainer_.notify_all();
}

/// Any call to the device or a drive may block, so none is made with the lock held.
template <typename Work>
bool Executor::unlocked(Lock& lock, const Work& work) {
  lock.unlock();
  try {
    work();
  } catch (...) {
    lock.lock();
    note_failure(std::current_exception());
    return false;
  }
  lock.lock();
  return true;
}

// The lanes.

void Executor::queue_on_stream(Lock& lock, OpId id) {
  const TaskGraph::Task& task = graph_[id];
  meter_.queued(id, now());
  std::vector<offload::EventPtr> before = graph_.events_before(id);
  const Stream stream = stream_of(task.lane);
  offload::Device& device = hardware_.device;
  Watched watched{id};
  offload::EventPtr event;
  router_.began(id);
  const bool queued = unlocked(lock, [&] {
    // The trainer may have collectives of its own on its stream, and two must never overlap.
    const auto* collective = std::get_if<Collective>(&task.operation);
    if (collective != nullptr && !device.is_immediate(collective->after)) {
      before.push_back(device.record(collective->after));
    }
    for (const offload::EventPtr& earlier : before) device.wait(stream, earlier);
    if (options_.stream_delay.count() > 0) device.pause(stream, options_.stream_delay);
    if (collective != nullptr) watched.start = device.record(stream);
    runner_.perform(task.operation, stream);
    event = device.record(stream);
  });
  if (queued) {
    note_queued(watched, std::move(event));
  } else {
    note_ended(id);
  }
}

void Executor::start_transfer(Lock& lock, OpId id) {
  const Move move = std::get<Move>(graph_[id].operation);
  router_.began(id);
  meter_.started(id, now());
  const auto done = [this, id](const std::exception_ptr& failure) {
    const Lock relock(mutex_);
    if (failure) note_failure(failure);
    note_ended(id);
  };
  if (!unlocked(lock, [&] { hardware_.tiers.transfer(move.from, move.to, done); })) note_ended(id);
}

void Executor::dispatch() {
  nvme::wake_promptly();
  Lock lock(mutex_);
  while (!exiting_) {
    if (const auto transfer = halted() ? std::nullopt : router_.next(Lane::Disk)) {
      start_transfer(lock, *transfer);
    } else if (const auto work = halted() ? std::nullopt : router_.next_for_a_stream()) {
      queue_on_stream(lock, *work);
    } else {
      wake_dispatcher_.wait(lock);
    }
  }
}

void Executor::work_on_host() {
  kernels::confine_thread(options_.cores);
  Lock lock(mutex_);
  while (!exiting_) {
    const std::optional<OpId> id = halted() ? std::nullopt : router_.next(Lane::Host);
    if (!id) {
      wake_host_.wait(lock);
      continue;
    }
    const Operation& operation = graph_[*id].operation;
    router_.began(*id);
    meter_.started(*id, now());
    unlocked(lock, [&] { runner_.perform(operation); });
    note_ended(*id);
  }
}

void Executor::watch(StreamLane& lane) {
  nvme::wake_promptly();
  Lock lock(mutex_);
  while (!exiting_) {
    if (lane.watched.empty()) {
      lane.wake.wait(lock);
      continue;
    }
    const Watched next = std::move(lane.watched.front());
    lane.watched.pop_front();
    const offload::EventPtr event = graph_[next.id].event;
    if (next.start) {
      unlocked(lock, [&] { next.start->synchronize(); });
      // Stop counting after a failure. An abort ends every queued collective, which would hide
      // which rank was behind.
      collectives_started_ += failure_ ? 0 : 1;
      in_collective_ = true;
    }
    unlocked(lock, [&] {
      event->synchronize();
      // A collective that failed may still reach its event, with garbage for a result.
      if (next.start) hardware_.communicator->check();
    });
    if (next.start) in_collective_ = false;
    note_ended(next.id);
  }
}

// The trainer's side.

void Executor::wait_until(Lock& lock, std::optional<OpId> subject,
                          const std::function<bool()>& done) {
  if (failure_) std::rethrow_exception(failure_);
  if (done()) return;
  meter_.thread_waits(subject, now());
  offload::InterruptWatch watch;
  while (!failure_ && !done()) {
    if (idle()) {
      note_failure(std::make_exception_ptr(
          Error("This call waits for an update of weights that are still on lease. Give a unit's "
                "lease back before the next call after its last submission.")));
      break;
    }
    wake_trainer_.wait_for(lock, offload::InterruptWatch::kPollInterval);
    if (watch.gives_up(operations_ended_) && !done()) {
      note_failure(std::make_exception_ptr(
          offload::interrupted_waiting_for("a drive, the device or a collective")));
    }
  }
  meter_.thread_resumes(now());
  if (failure_) std::rethrow_exception(failure_);
}

void Executor::begin_visit(Lock& lock, OpId id) {
  const TaskGraph::Task& task = graph_[id];
  meter_.visit_began(id, now());
  if (!task.on_stream) return;
  const Stream stream = std::get<Visit>(task.operation).stream.value();
  const std::vector<offload::EventPtr> before = graph_.events_before(id);
  unlocked(lock, [&] {
    for (const offload::EventPtr& earlier : before) hardware_.device.wait(stream, earlier);
    runner_.perform(task.operation, stream);
  });
}

void Executor::add(OpId id, Operation operation, std::span<const OpId> after) {
  const Lane lane = lane_of(operation);
  bool on_stream = lane >= Lane::Up;
  if (const auto* visit = std::get_if<Visit>(&operation)) {
    on_stream = visit->stream && !hardware_.device.is_immediate(*visit->stream);
  }
  Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  std::vector<OpId> ready;
  graph_.add(id, std::move(operation), on_stream, after, ready);
  route(ready);
  if (lane < Lane::Collectives) return;

  wait_until(lock, id, [&] { return graph_[id].blockers == 0; });
  if (lane == Lane::Collectives) {
    last_collective_ = id;
    queue_on_stream(lock, id);
  } else {
    begin_visit(lock, id);
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Executor::leave(OpId visit) noexcept {
  Lock lock(mutex_);
  const TaskGraph::Task& task = graph_[visit];
  const auto* details = std::get_if<Visit>(&task.operation);
  offload::EventPtr event;
  router_.began(visit);
  meter_.visit_left(visit, now());
  if (task.on_stream &&
      unlocked(lock, [&] { event = hardware_.device.record(details->stream.value()); })) {
    note_queued({visit}, std::move(event));
  } else {
    note_ended(visit);
  }
}

bool Executor::finished(OpId id) {
  const Lock lock(mutex_);
  return !graph_.contains(id);
}

void Executor::fence(Stream stream) {
  Lock lock(mutex_);
  const OpId id = last_collective_.value_or(0);
  if (last_collective_ && graph_.contains(id)) {
    if (hardware_.device.is_immediate(stream)) {
      wait_until(lock, id, [&] { return !graph_.contains(id); });
    } else if (const offload::EventPtr event = graph_[id].event) {
      unlocked(lock, [&] { hardware_.device.wait(stream, event); });
    }
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Executor::drain() {
  Lock lock(mutex_);
  wait_until(lock, std::nullopt, [&] { return idle(); });
}

std::exception_ptr Executor::fail(std::exception_ptr failure) {
  const Lock lock(mutex_);
  note_failure(std::move(failure));
  return failure_;
}

void Executor::check() {
  const Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

Executor::Health Executor::health() {
  const Lock lock(mutex_);
  Health health{.operations_ended = operations_ended_,
                .collectives_pending = router_.in_flight(Lane::Collectives) > 0,
                .collectives_started = collectives_started_,
                .failure = failure_};
  for (const Lane lane : {Lane::Up, Lane::Down, Lane::Compute, Lane::Collectives, Lane::Trainer}) {
    health.device_busy = health.device_busy || router_.in_flight(lane) > 0;
  }
  // Work that has begun waits for no other lane. Work on a stream may, so it is blamed last.
  if (router_.in_flight(Lane::Disk) > 0) {
    health.waits_for = Lane::Disk;
  } else if (router_.in_flight(Lane::Host) > 0) {
    health.waits_for = Lane::Host;
  } else if (in_collective_) {
    health.waits_for = Lane::Collectives;
  } else if (health.device_busy) {
    health.waits_for = Lane::Trainer;
  }
  return health;
}

bool Executor::stop(Seconds patience) {
  Lock lock(mutex_);
  stopping_ = true;
  const double deadline = now() + patience.count();
  offload::InterruptWatch watch;
  while (router_.any_in_flight() && now() < deadline && !watch.gives_up(operations_ended_)) {
    wake_trainer_.wait_for(lock, offload::InterruptWatch::kPollInterval);
  }
  return !router_.any_in_flight();
}

Activity Executor::activity() {
  const Lock lock(mutex_);
  return meter_.activity(now());
}

void Executor::start_trace() {
  const Lock lock(mutex_);
  meter_.start_trace();
}

std::optional<std::vector<Span>> Executor::stop_trace() {
  const Lock lock(mutex_);
  return meter_.stop_trace();
}

}  // namespace overspill::detail
