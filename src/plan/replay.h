#pragma once

#include "src/calls/passes.h"
#include "src/plan/attempt.h"
#include "src/runtime/virtual_clock.h"

namespace overspill::detail {

/// The engine's own schedules on the virtual clock, driven by a trainer that only takes time.
class Replay {
 public:
  /// Tiles are merged until the model has about `most_tiles`, which bounds the replay's own time.
  Replay(const Problem& problem, const Attempt& attempt, const Outlook& outlook,
         std::uint64_t most_tiles);

  /// Returns what the step took. `after_compute` is called inside each lease on weights, once the
  /// unit's work is queued.
  Activity step(const std::function<void()>& after_compute = {});

  /// Measures a step that starts with the usual pending work: the second, or the third if the
  /// second ends with moments still to write.
  Activity steady_step();

  /// As `Engine::synchronize`.
  void synchronize();

  VirtualClock& clock() { return clock_; }

 private:
  void micro_batch(bool last, const std::function<void()>& after_compute);
  void submit(std::size_t unit, bool last);
  int repeat_on_paper(int most, const Activity& before, std::uint64_t moments_before,
                      Activity& correction);

  const Workload& workload_;
  std::vector<bool> first_call_;  // By call: no earlier one uses its unit.
  std::size_t coarseness_;
  MemoryMap map_;
  VirtualClock clock_;
  std::unique_ptr<Control> control_;
  Agreement agreement_;
  Schedules schedules_;
  Steps steps_;
  Passes passes_;
  std::array<Group, 1> groups_;
  bool left_moments_ = false;
};

/// What the trainer alone takes for a step.
double compute_seconds(const Outlook& outlook, int ranks);

}  // namespace overspill::detail
