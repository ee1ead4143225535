#include "src/engine/session.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

#include "kernels/host/simd.h"
#include "src/comm/gloo.h"

namespace overspill::detail {
namespace {

/// How many grace periods the end of a failed job waits for work in flight.
constexpr int kGracesForWorkInFlight = 2;

/// Unpinning a terabyte takes minutes, whatever `timeout` says.
constexpr int kGracesForFreeing = 120;

std::chrono::microseconds stream_delay() {
  const char* text = std::getenv("OVERSPILL_STREAM_DELAY_US");
  return std::chrono::microseconds(text == nullptr ? 0 : std::strtol(text, nullptr, 10));
}

bool is_interruption(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const InterruptedError&) {
    return true;
  } catch (...) {
    return false;
  }
  return false;
}

std::unique_ptr<Control> connect(const World& world, const Config& config) {
  if (world.size < 1 || world.rank < 0 || world.rank >= world.size || world.local_rank < 0) {
    throw ConfigError(fmt::format("Rank {} of {}, with local rank {}, is no place in a job.",
                                  world.rank, world.size, world.local_rank));
  }
  if (world.size == 1) return nullptr;
  if (!world.rendezvous) {
    throw ConfigError(fmt::format(
        "The {} ranks have nowhere to meet. Set OVERSPILL_RENDEZVOUS to a directory that all "
        "machines share, or give the World a rendezvous.",
        world.size));
  }
  return make_gloo_control(world, timeout_of(config));
}

}  // namespace

OpenEngine::OpenEngine(ModelSpec model, const Config& config, const World& world, Backends backends,
                       Control* control, Agreement& agreement, Watchdog& watchdog)
    : control(control),
      warn(config.on_warning),
      checkpoint_io{config.io, Executor::Seconds(config.timeout), backends.wrap_queue},
      layout(std::move(model), world.size, config.algorithm),
      platform(layout, config, world, std::move(backends), control, agreement, watchdog),
      executor(platform.hardware(), {platform.cores(), stream_delay()}),
      schedules(layout, platform.map(), executor, agreement),
      steps(schedules),
      passes(schedules, steps, platform.plan().weight_leases),
      state(schedules, control),
      gradients(schedules, steps, state),
      whole_arrays(schedules, steps,
                   [this](void* to, const void* from, std::size_t bytes, Stream stream) {
                     executor.copy(to, from, bytes, stream);
                   }),
      checkpoints(schedules, passes, steps, state) {}

Stats OpenEngine::stats() {
  Stats stats;
  steps.report(stats);
  const offload::Tiers& tiers = platform.hardware().tiers;
  stats.fetches = schedules.weights.loads();
  stats.io_backend = tiers.io_backend();
  stats.simd = kernels::simd::target_name();
  stats.cores = platform.cores();
  stats.peak_bytes = schedules.map.total_bytes;
  stats.nvme_read_bytes = tiers.moved(Tier::Nvme, Tier::Host);
  stats.nvme_written_bytes = tiers.moved(Tier::Host, Tier::Nvme);
  stats.to_device_bytes = tiers.moved(Tier::Host, Tier::Device);
  stats.from_device_bytes = tiers.moved(Tier::Device, Tier::Host);
  stats.collective_bytes = executor.collective_bytes();
  stats.checksum_seconds = tiers.checksum_seconds();
  stats.stall_seconds = activity().stalls_by_cause();
  return stats;
}

Activity OpenEngine::activity() {
  Activity result = executor.activity();
  result.rank_seconds = schedules.agreement.seconds_waited();
  return result;
}

Session::Session(ModelSpec model, Config config, const World& world, Backends backends)
    : owner_(getpid()),
      rank_(world.rank),
      timeout_(config.timeout),
      grace_(backends.grace),
      parts_(std::make_unique<Parts>()) {
  const offload::InterruptibleCall call;
  config.validate();
  if (!config.on_warning) {
    config.on_warning = [](const std::string& text) {
      fmt::print(stderr, "overspill: {}\n", text);
    };
  }
  parts_->control = connect(world, config);
  parts_->agreement = std::make_unique<Agreement>(parts_->control.get());
  watchdog_ =
      std::make_unique<Watchdog>(parts_->control.get(), Watchdog::Options{timeout_, grace_});
  try {
    parts_->engine =
        std::make_unique<OpenEngine>(std::move(model), config, world, std::move(backends),
                                     parts_->control.get(), *parts_->agreement, *watchdog_);
    parts_->agreement->meet("the end of the set-up");
  } catch (const std::exception&) {
    const std::exception_ptr failure = end_job(std::current_exception());
    // The watchdog ends an interrupted set-up as if a rank had been lost.
    if (explain(failure).second && offload::InterruptWatch().interrupted()) {
      throw offload::interrupted_waiting_for("the other ranks to start");
    }
    std::rethrow_exception(failure);
  }
  OpenEngine& engine = *parts_->engine;
  plan_ = engine.platform.plan();
  watchdog_->watch(engine.executor, engine.platform.hardware().communicator);
}

Session::~Session() {
  if (getpid() == owner_) {
    shut_down();
    return;
  }
  // A forked child has none of the threads, and none of the pools.
  static_cast<void>(parts_.release());
  static_cast<void>(watchdog_.release());
}

Session::Turn::Turn(Session& session) : session_(session) {
  if (getpid() != session.owner_) {
    throw UsageError("An engine cannot be used in a forked child. Keep the model out of workers.");
  }
  if (session.holder_ == std::this_thread::get_id()) {
    throw UsageError("An engine cannot be called from a callback of its own. Call it afterwards.");
  }
  session.mutex_.lock();
  session.holder_ = std::this_thread::get_id();
}

Session::Turn::~Turn() {
  for (const auto& call : std::exchange(session_.put_off_, {})) {
    if (session_.parts_) call(*session_.parts_->engine);
  }
  session_.holder_ = std::thread::id();
  session_.mutex_.unlock();
}

OpenEngine& Session::open() {
  if (!parts_) throw UsageError("The engine is closed. Export the weights before closing it.");
  if (failure_) std::rethrow_exception(failure_);
  return *parts_->engine;
}

void Session::run_if_open(const std::function<void(OpenEngine&)>& call) {
  const Turn turn(*this);
  if (parts_) call(*parts_->engine);
}

void Session::give_back(const std::function<void(OpenEngine&)>& call) noexcept {
  if (getpid() != owner_) return;
  if (holder_ == std::this_thread::get_id()) return put_off_.push_back(call);
  const std::lock_guard lock(mutex_);
  if (parts_) call(*parts_->engine);
}

/// Tells the other ranks. Returns the failure, or that of the rank that caused it.
std::exception_ptr Session::end_job(const std::exception_ptr& failure) {
  std::exception_ptr reported = watchdog_->report(failure);
  // A rank that waits on the control channel is not woken by its watchdog, so tell it there too.
  const auto [message, from_peer] = explain(reported);
  const std::string cause = parts_->agreement->announce_failure(message, from_peer);
  return from_peer && !cause.empty() ? std::make_exception_ptr(RankError(cause)) : reported;
}

void Session::fail(std::exception_ptr failure) {
  if (!failure_) failure_ = end_job(parts_->engine->executor.fail(std::move(failure)));
  std::rethrow_exception(failure_);
}

void Session::close() {
  if (const Turn turn(*this); parts_ == nullptr || failure_) return shut_down();
  std::exception_ptr late;
  try {
    run([&](OpenEngine& engine) {
      engine.schedules.agreement.meet("close");
      engine.executor.drain();
      if (Communicator* communicator = engine.platform.hardware().communicator) {
        const Watchdog::Limit limit(*watchdog_, 2 * timeout_ + grace_, "closing its communicator");
        watchdog_->stop_polling();
        communicator->finish();
      }
      engine.schedules.agreement.meet("the end of close");
    });
  } catch (...) {
    late = std::current_exception();
  }
  const Turn turn(*this);
  shut_down(late != nullptr);
  if (late) std::rethrow_exception(late);
}

void Session::abort(const std::string& cause) {
  try {
    run([&](OpenEngine&) { throw Error(cause); });
  } catch (const std::exception&) {
    close();  // The caller has its own error to report.
  }
}

void Session::shut_down(bool farewell) noexcept {
  if (!parts_) return;
  OpenEngine& engine = *parts_->engine;
  last_stats_ = engine.stats();
  watchdog_->stop_escalating();
  const Executor::Seconds patience = is_interruption(failure_)
                                         ? offload::InterruptWatch::kPollInterval
                                         : std::min(timeout_, kGracesForWorkInFlight * grace_);
  bool quiet = engine.executor.stop(patience);
  watchdog_->stop_polling();
  watchdog_->abort_collectives();
  quiet = quiet || engine.executor.stop(failure_ ? patience : timeout_);
  watchdog_->stop_watching(farewell);
  parts_->control.reset();
  // A drive or a GPU that has not answered may still write to the pools.
  if (!quiet) static_cast<void>(parts_.release());
  {
    const Watchdog::Limit limit(*watchdog_, std::max(timeout_, kGracesForFreeing * grace_),
                                "freeing its memory, which waits for the trainer's own kernels,");
    parts_.reset();
  }
  watchdog_.reset();
}

Stats Session::stats() {
  const Turn turn(*this);
  return parts_ ? parts_->engine->stats() : last_stats_;
}

}  // namespace overspill::detail
