#pragma once

#include <limits>

#include "src/calls/passes.h"
#include "src/calls/whole_arrays.h"
#include "src/plan/attempt.h"
#include "src/runtime/virtual_clock.h"

namespace overspill::detail {

/// The engine's own schedules on the virtual clock, driven by a trainer that only takes time.
class Replay {
 public:
  /// Tiles are merged until the model has about `most_tiles`, and micro-batches until a group has
  /// `most_members`. That bounds the replay's own time.
  Replay(const Problem& problem, const Attempt& attempt, const Outlook& outlook,
         std::uint64_t most_tiles, int most_members = std::numeric_limits<int>::max());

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
  /// The micro-batches of a group, of which each member stands for `weight`.
  struct Members {
    std::size_t count = 1;
    double weight = 1;
    const std::function<void()>& after_compute;
    std::vector<std::shared_ptr<const StashTicket>> stashes;  ///< By call, and then by member.
  };

  void run_group(int size, bool last, const std::function<void()>& after_compute);
  void use(const Members& members, std::size_t unit, double flops, double bytes);
  void forward(Members& members, std::size_t call, std::size_t member);
  void get_back(Members& members, std::size_t call, std::size_t member);
  void backward(Members& members, std::size_t call, std::size_t member, bool was_recomputed);
  void backward_through_block(Members& members, std::size_t first, std::size_t end);
  void run_muon();
  std::vector<WholeArray> arrays_for_muon(std::span<const TensorId> matrices, bool going_out);
  int repeat_on_paper(int most, const Activity& before, std::uint64_t moments_before,
                      Activity& correction);

  const Workload& workload_;
  std::vector<bool> first_call_;  // By call: no earlier one uses its unit.
  int lockstep_;
  int most_members_;
  std::size_t coarseness_;
  MemoryMap map_;
  VirtualClock clock_;
  std::unique_ptr<Control> control_;
  Agreement agreement_;
  Schedules schedules_;
  Steps steps_;
  Passes passes_;
  WholeArrays whole_arrays_;
  std::array<Group, 2> groups_;  // For the kernels, and for Muon.
  bool left_moments_ = false;
};

/// What the trainer alone takes for a step.
double compute_seconds(const Outlook& outlook, int ranks);

}  // namespace overspill::detail
