#pragma once

#include <algorithm>

#include "src/state/planes.h"

namespace overspill::detail {

/// Where arithmetic runs. Operands that live elsewhere are staged there, a tile at a time.
enum class Side : std::uint8_t { Device, Host };

constexpr Tier memory_of(Side side) {
  return side == Side::Device ? Tier::Device : Tier::Host;
}

/// When the moments of a step that ends in `step()` are written. See Note [Weights first].
enum class MomentsDue : std::uint8_t {
  WithWeights,
  BeforeNextGradient,
  BeforeNextStep,  ///< A copy of the gradient is kept beside the moments until then.
};

/// What the plan says about one unit: each role's home, and where and when its arithmetic runs.
struct Placement {
  ByRole<Tier> homes;
  Side accumulate_on = Side::Device;
  Side update_on = Side::Device;
  MomentsDue moments_due = MomentsDue::WithWeights;
  bool reduces_early = false;  ///< See Note [Early reduction].

  bool uses_drives() const { return std::ranges::count(homes.values, Tier::Nvme) > 0; }
  bool operator==(const Placement&) const = default;
};

/// The most buffers that one tile holds at once, in each ring that serves arithmetic.
struct RingNeeds {
  std::size_t device = 0;
  std::size_t gradient = 0;
  std::size_t update = 0;
  std::size_t drive_update = 0;  ///< In place of `update`, for a flat with a plane on the drives.

  /// Raises these needs to cover a flat with this placement.
  void include(const FlatKind& flat, const Placement& placement);
  bool operator==(const RingNeeds&) const = default;
};

}  // namespace overspill::detail
