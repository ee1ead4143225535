#pragma once

#include <cstdint>
#include <string>

#include "overspill/tier.h"

namespace overspill {

/// Numbers of slots. A slot is device memory for the weights, or the gradients, of one unit.
struct SlotCounts {
  std::size_t weights = 0;
  std::size_t gradients = 0;
};

/// The fewest slots that a plan for a model of several units can have. With several ranks, one
/// slot of each kind stays free to serve a rank that runs other units.
constexpr SlotCounts fewest_slots(int ranks) {
  return ranks > 1 ? SlotCounts{3, 2} : SlotCounts{2, 1};
}

/// What the engine decided before it read a weight. Bytes are those of one rank.
struct Plan {
  int stage = 0;
  int ranks = 1;
  std::string device;  ///< "cpu", or such as "cuda:0".
  std::string reason;  ///< Why this stage and placement.
  std::uint64_t parameters = 0;
  std::uint64_t trainable_parameters = 0;

  TierBytes weight_bytes;
  TierBytes gradient_bytes;
  TierBytes optimizer_bytes;
  TierBytes total_bytes;  ///< The state, plus slots and staging.
  TierBytes budget_bytes;
  std::uint64_t activation_bytes = 0;  ///< Of the device, assumed to be the trainer's.

  /// How many units the trainer may have fetched at once. With `Config::tokens` or
  /// `Config::workload`, the planner may lower it to two to make room for state.
  std::size_t weight_leases = 0;

  /// Of the optimizer's bytes off the device: those that the device updates, and those whose
  /// moments are written in a second pass.
  std::uint64_t device_updated_bytes = 0;
  std::uint64_t late_moment_bytes = 0;

  /// Where a group's activations wait for backward. Those on the device are part of
  /// `activation_bytes`. The others are the capacity of `Engine::put_away`, and part of
  /// `total_bytes`.
  TierBytes kept_activation_bytes;

  /// Each buffer that is put away takes whole pages of this size.
  std::uint64_t activation_page_bytes = 0;

  /// The most micro-batches in a group, which goes through each unit on one fetch.
  int lockstep = 1;

  std::uint64_t state_bytes(Tier tier) const {
    return weight_bytes[tier] + gradient_bytes[tier] + optimizer_bytes[tier];
  }

  /// A small table for people.
  std::string describe() const;
};

}  // namespace overspill
