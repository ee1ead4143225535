#pragma once

#include <sys/types.h>

#include <mutex>

#include "src/engine/passes.h"
#include "src/engine/platform.h"
#include "src/engine/state_access.h"

namespace overspill::detail {

/// Everything of an open engine, each part built on those before it.
struct Machinery {
  Machinery(ModelSpec model, const Config& config, const World& world, Backends backends,
            Control* control, Agreement& agreement);

  Stats stats();

  Control* control;
  Layout layout;
  Platform platform;
  Executor executor;
  Context context;
  Steps steps;
  Passes passes;
  StateAccess state;
  bool loaded = false;
  std::size_t gradient_ticket = 0;  ///< That of the open lease on gradients.
};

/// An engine's life: one call at a time, the first failure, and the end.
class Session {
 public:
  Session(ModelSpec model, Config config, const World& world, Backends backends);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Runs a call of the trainer. Any error but those that refuse a call before it has changed
  /// anything is the end of the job, here and on the other ranks.
  template <typename Call>
  auto run(const Call& call) {
    require_same_process();
    const std::lock_guard lock(mutex_);
    Machinery& machinery = open();
    try {
      machinery.executor.check();
      return call(machinery);
    } catch (const ConfigError&) {
      throw;
    } catch (const UsageError&) {
      throw;
    } catch (const NonFiniteError&) {
      throw;
    } catch (...) {
      fail(std::current_exception());
    }
  }

  /// For leases, which come back in destructors, perhaps after the end.
  void give_back(const std::function<void(Machinery&)>& call) noexcept;

  /// Ends the job from within `run`, and throws the failure or the one that caused it.
  [[noreturn]] void fail(std::exception_ptr failure);

  void close();
  void abort(const std::string& cause);
  Stats stats();
  const Plan& plan() const { return plan_; }
  int rank() const { return rank_; }

 private:
  /// On the heap, so that it can be left alone where freeing it would be unsafe.
  struct Parts {
    std::unique_ptr<Control> control;
    std::unique_ptr<Agreement> agreement;
    std::unique_ptr<Machinery> machinery;
  };

  Machinery& open();
  void require_same_process() const;
  void shut_down() noexcept;

  const pid_t owner_;
  const int rank_;
  const Executor::Seconds timeout_;
  Plan plan_;

  std::mutex mutex_;
  std::unique_ptr<Parts> parts_;
  std::exception_ptr failure_;
  Stats last_stats_;
};

}  // namespace overspill::detail
