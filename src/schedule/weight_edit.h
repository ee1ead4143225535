#pragma once

#include <cstdint>
#include <vector>

namespace overspill::detail {

/// What writes have done to this rank's part of a bf16 tensor since its last update.
///
/// Note [Edited weights]
/// A weight that a write changes must lose its remainder, so that its master is the new value. But
/// trainers also swap an average in to evaluate it, and then write the weights back. So a write
/// only marks the remainders, which then read as zero, and the next step clears them. A write that
/// restores all of the earlier bits takes the marks away.
struct WeightEdit {
  std::uint64_t hash_before = 0;
  std::vector<bool> changed;  ///< By element.
};

}  // namespace overspill::detail
