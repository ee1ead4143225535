#pragma once

#include "src/plan/attempt.h"

namespace overspill::detail {

/// What `auto` may move off the device. State that stays there needs no staging buffers.
enum class Spill : std::uint8_t { Nothing, AllButWeights, Anything };

/// The order in which the roles fill a tier, lowest number first. Roles with the same number go in
/// together, a unit at a time.
using FillOrder = ByRole<int>;

/// Shares are whole numbers from 0 (none) to `kWhole` (all).
inline constexpr int kWhole = 16;

/// The few choices from which a whole placement follows. They apply where a setting is `auto`.
struct Recipe {
  int stage = 0;
  Spill spill = Spill::Anything;
  int slots_given_up = 0;

  /// 0 allows wide tiles, and 1 gives the usual size. Each further cut halves the tile, which
  /// leaves more memory for state.
  int tile_cuts = 0;
  FillOrder device_order{{0, 1, 2}};
  FillOrder host_order{{0, 1, 2}};
  int front = kWhole;  ///< Share of a tier's room for the first units. The rest is spread evenly.

  /// Shares of the optimizer's state in RAM and on the drives that the device updates.
  int streamed_from_host = 0;
  int streamed_from_nvme = 0;

  int late_moments = 0;  ///< Share of the state off the device. See Note [Weights first].
  bool keeps_gradients = false;
  bool reduces_early = false;
  int lockstep = 1;

  /// The search does not vary these. They are here because rank 0 sends its recipe to the other
  /// ranks, which must place activations alike even if their hints differ.
  KeptActivations kept;
  Unpinned unpinned;

  bool operator==(const Recipe&) const = default;
};

}  // namespace overspill::detail
