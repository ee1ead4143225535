#pragma once

#include "overspill/forecast.h"
#include "src/plan/planner.h"
#include "src/runtime/virtual_clock.h"
#include "src/schedule/passes.h"

namespace overspill::detail {

/// The engine's own schedules on the virtual clock, driven by a trainer that only takes time.
class Replay {
 public:
  Replay(const Layout& layout, const Planned& planned, const Machine& machine,
         const Workload& workload);

  /// `after_compute` is called inside each lease on weights, once the unit's work is queued.
  void step(int micro_batches, const std::function<void()>& after_compute = {});

  /// Measures the second of two steps, since the first leaves it the usual pending work.
  Activity steady_step(int micro_batches);

  /// As `Engine::synchronize`.
  void synchronize();

  double compute_seconds() const;
  VirtualClock& clock() { return clock_; }

 private:
  void submit(std::size_t unit, bool last);

  const Workload& workload_;
  std::unique_ptr<Control> control_;
  Agreement agreement_;
  VirtualClock clock_;
  Schedules schedules_;
  Steps steps_;
  Passes passes_;
  std::array<Group, 1> groups_;
};

}  // namespace overspill::detail
