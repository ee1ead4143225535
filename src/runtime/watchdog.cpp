#include "src/runtime/watchdog.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

#include "src/comm/gloo.h"

namespace overspill::detail {
namespace {

constexpr std::chrono::milliseconds kTick{50};

/// A longer gap between ticks means that the process was suspended, as by Ctrl-Z or a scheduler.
constexpr double kLongestTickSeconds = 0.5;

/// An abort that works takes a few seconds.
constexpr int kGracesForAnAbort = 6;

/// Takes no lock, which a blocked thread might hold.
void print(const std::string& text) {
  const std::string line = fmt::format("overspill: {}\n", text);
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

[[noreturn]] void end_process(const std::string& why) {
  print(why);
  std::_Exit(EXIT_FAILURE);
}

bool is_collective_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const CollectiveError&) {
    return true;
  } catch (...) {
    return false;
  }
}

const char* suspect(Lane lane) {
  switch (lane) {
    case Lane::Disk:
      return "a drive in nvme_dirs";
    case Lane::Host:
      return "the host's workers";
    case Lane::Collectives:
      return "a collective that every rank has started, so check the links between the devices";
    default:
      return "the device, where the trainer's own work may be stuck";
  }
}

}  // namespace

std::pair<std::string, bool> explain(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const RankError& error) {
    return {error.what(), true};
  } catch (const std::exception& error) {
    return {error.what(), false};
  } catch (...) {
    return {"an exception of an unknown type", false};
  }
}

Watchdog::Limit::Limit(Watchdog& watchdog, Seconds patience, const char* activity)
    : watchdog_(watchdog) {
  const Lock lock(watchdog.mutex_);
  entry_ = watchdog.limits_.emplace(
      watchdog.limits_.end(), watchdog.now_ + patience.count(),
      fmt::format("Rank {} has been stuck {} for {:g} s, so its process ends.", watchdog.rank_,
                  activity, patience.count()));
}

Watchdog::Limit::~Limit() {
  const Lock lock(watchdog_.mutex_);
  watchdog_.limits_.erase(entry_);
}

Watchdog::Watchdog(Control* control, const Options& options)
    : options_(options), rank_(control == nullptr ? 0 : control->rank()) {
  if (control != nullptr) {
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
    heartbeats_ = make_gloo_heartbeats(*control, start_up_timeout(timeout));
  }
  timekeeper_ = std::jthread([this](const std::stop_token& stop) { keep_time(stop); });
}

void Watchdog::watch(Executor& executor, Communicator* communicator) {
  const Lock lock(mutex_);
  executor_ = &executor;
  communicator_ = communicator;
  if (communicator == nullptr) return;
  poller_ = std::jthread([this](const std::stop_token& stop) { poll_communicator(stop); });
}

void Watchdog::stop_escalating() {
  const Lock lock(mutex_);
  trainer_told_ = true;
}

void Watchdog::stop_polling() {
  poller_ = {};
}

void Watchdog::stop_watching(bool farewell) {
  stop_polling();
  if (heartbeats_ && farewell) {
    heartbeats_->set_ending(Pulse::State::Left, "");
    heartbeats_->flush();
  }
  const Lock lock(mutex_);
  executor_ = nullptr;
  communicator_ = nullptr;
  heartbeats_.reset();
}

void Watchdog::abort_collectives() {
  if (communicator_ == nullptr) return;
  const Limit limit(*this, kGracesForAnAbort * options_.grace, "aborting its collectives");
  communicator_->abort();
}

std::exception_ptr Watchdog::report(const std::exception_ptr& failure) {
  Lock lock(mutex_);
  const Executor::Health health = executor_ == nullptr ? Executor::Health{} : executor_->health();
  trainer_told_ = true;
  if (!trouble_) note_trouble(failure, health);
  lock.unlock();
  // The others must hear the cause before an abort shows them a symptom.
  if (heartbeats_) heartbeats_->flush();
  abort_collectives();
  if (!explain(failure).second) return failure;
  lock.lock();
  const std::string cause = blame(is_collective_error(failure));
  return cause.empty() ? failure : std::make_exception_ptr(RankError(cause));
}

void Watchdog::poll_communicator(const std::stop_token& stop) {
  Lock lock(mutex_);
  while (!changed_.wait_for(lock, stop, kTick, [&] { return trouble_.has_value(); })) {
    if (stop.stop_requested()) return;
    lock.unlock();
    try {
      communicator_->check();
    } catch (...) {
      executor_->fail(std::current_exception());
    }
    lock.lock();
  }
  lock.unlock();
  if (heartbeats_) heartbeats_->flush();
  abort_collectives();
}

// The rest runs with the lock held.

void Watchdog::keep_time(const std::stop_token& stop) {
  Lock lock(mutex_);
  for (auto last = std::chrono::steady_clock::now(); !stop.stop_requested();) {
    changed_.wait_for(lock, stop, kTick, [] { return false; });
    const auto time = std::chrono::steady_clock::now();
    now_ += std::min(Seconds(time - std::exchange(last, time)).count(), kLongestTickSeconds);
    for (const auto& [deadline, message] : limits_) {
      if (now_ > deadline) end_process(trouble_ ? trouble_->message + " " + message : message);
    }
    if (heartbeats_) peers_.update(heartbeats_->peers(), now_);
    if (executor_ != nullptr) {
      inspect();
    } else if (peers_.any_failed() || peers_.any_disconnected() ||
               peers_.longest_silence() > options_.timeout.count() || set_up_.interrupted()) {
      lost_in_set_up_.request_stop();
    }
  }
}

void Watchdog::inspect() {
  const Executor::Health health = executor_->health();
  const bool moved =
      std::exchange(operations_ended_, health.operations_ended) != health.operations_ended;
  if (moved || !health.waits_for) progress_at_ = now_;
  if (!health.collectives_pending || !peers_.any_disconnected()) all_connected_at_ = now_;
  if (heartbeats_) heartbeats_->set_collectives_started(health.collectives_started);
  if (trouble_) return escalate(health);
  if (const std::exception_ptr failure = health.failure ? health.failure : diagnose(health)) {
    executor_->fail(failure);
    note_trouble(failure, health);
  }
}

std::exception_ptr Watchdog::diagnose(const Executor::Health& health) {
  const double timeout = options_.timeout.count();
  const bool stalled = now_ - progress_at_ > timeout;
  const bool in_collective = health.waits_for == Lane::Collectives;
  stuck_in_ = in_collective && now_ - progress_at_ > timeout / 2 ? health.collectives_started : 0;
  // A rank may rightly exit just after its part of the last collective, so this takes a moment.
  const bool deserted = now_ - all_connected_at_ > options_.grace.count() / 2;
  const bool lost = peers_.any_failed() || peers_.longest_silence() > timeout || deserted;
  if (lost || (stalled && in_collective)) {
    const std::string cause = blame(health.collectives_pending);
    if (!cause.empty()) return std::make_exception_ptr(RankError(cause));
    if (lost) return std::make_exception_ptr(CollectiveError("Another rank's collective failed."));
  }
  if (!stalled) return nullptr;
  return std::make_exception_ptr(TimeoutError(fmt::format(
      "Nothing has finished for {:g} s while waiting for {}. If it is only slow, raise timeout.",
      timeout, suspect(health.waits_for.value()))));
}

std::string Watchdog::blame(bool in_collective) {
  if (heartbeats_) peers_.update(heartbeats_->peers(), now_);
  return peers_.blame({options_.timeout.count() / 2, in_collective, stuck_in_});
}

void Watchdog::note_trouble(const std::exception_ptr& failure, const Executor::Health& health) {
  const auto [message, from_peer] = explain(failure);
  // A broken collective's own message names no rank, so it is of no use to the others.
  const std::string cause = is_collective_error(failure) ? blame(true) : message;
  const double began_at = std::min(progress_at_, now_ - peers_.longest_silence());
  trouble_ = {cause.empty() ? message : cause, from_peer, health.collectives_pending, began_at,
              now_};
  changed_.notify_all();
  if (!heartbeats_) return;
  heartbeats_->set_ending(from_peer ? Pulse::State::FailedWithPeer : Pulse::State::Failed, cause);
}

void Watchdog::escalate(const Executor::Health& health) {
  Trouble& trouble = trouble_.value();
  if (trainer_told_ || now_ - trouble.noticed_at < options_.grace.count() / 2) return;
  if (std::exchange(trouble.spoils_results, false)) {
    print(trouble.message + " What this rank has computed since then is undefined.");
  }
  // With a lost rank, the trainer may be blocked in a collective of its own.
  const bool may_be_blocked = health.device_busy || trouble.from_peer;
  if (may_be_blocked && now_ - trouble.noticed_at > options_.grace.count() &&
      now_ - trouble.began_at > options_.timeout.count()) {
    end_process(fmt::format(
        "{} The trainer of rank {} is blocked and cannot get this error, so its process ends.",
        trouble.message, rank_));
  }
}

}  // namespace overspill::detail
