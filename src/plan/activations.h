#pragma once

// Where the planner puts what forward keeps for backward.

#include "offload/budget.h"
#include "src/state/memory_map.h"

namespace overspill::detail {

/// What a group of `lockstep` micro-batches keeps.
struct KeptActivations {
  KeptActivations() = default;
  KeptActivations(const Workload& workload, const offload::Budget& budget, int lockstep = 1);

  std::uint64_t bytes = 0;
  std::uint64_t excess = 0;  ///< Beyond the room that is left to the trainer in any case.
  bool may_take_budget = false;

  /// What the group's waiting micro-batches hold cannot be moved, so it takes that room first.
  std::uint64_t waiting_from_budget = 0;
  bool waiting_fits = true;

  std::uint64_t page_bytes = 0;
  std::size_t pages = 0;
  std::size_t pages_of_largest_call = 0;

  bool operator==(const KeptActivations&) const = default;
};

/// How many pages of that size a micro-batch fills.
std::size_t pages_kept(const Workload& workload, std::uint64_t page_bytes);

struct PlacedActivations {
  ActivationPages pages;
  std::uint64_t on_device = 0;
  std::uint64_t from_budget = 0;  ///< Of those, what the engine's budget gives up to the trainer.
};

/// `room` is what the tiers have left. With `lean`, the window and the ring are the smallest.
PlacedActivations place_activations(const KeptActivations& kept, std::optional<Tier> home,
                                    const TierBytes& room, bool lean);

}  // namespace overspill::detail
