#pragma once

// Sizes the slots and the staging buffers.

#include "src/plan/recipe.h"

namespace overspill::detail {

struct PoolNeeds {
  RingNeeds rings;
  bool weight_slots = false;
  bool streams_updates = false;  ///< The device updates optimizer state that lives elsewhere.

  /// Raises these needs to cover a flat with this placement.
  void include(const FlatKind& flat, const Placement& placement);
  bool operator==(const PoolNeeds&) const = default;
};

/// The pool sizes to try, from the largest to the smallest with which every schedule still
/// finishes.
std::vector<PoolSizes> pool_choices(const Problem& problem, const PoolNeeds& needs,
                                    const Recipe& recipe);

/// Only drives need many tiles in flight. Without them, the same staging makes fewer and larger
/// tiles, and so fewer operations, each of which takes time from Adam's cores.
std::optional<PoolSizes> with_wider_tiles(const Problem& problem, PoolSizes pools);

/// Spends spare host memory on keeping the drives busy.
void deepen_pools(const Problem& problem, Attempt& attempt);

}  // namespace overspill::detail
