#pragma once

// The planner's input (`Problem`), and a candidate placement (`Attempt`).

#include <algorithm>

#include "offload/budget.h"
#include "overspill/machine.h"
#include "src/plan/activations.h"

namespace overspill::detail {

/// Sizes that users never set, and tests do. The defaults leave them to the planner.
struct Tuning {
  std::uint64_t tile_elements = 0;
  bool smallest_pools = false;
};

/// What a prediction assumes.
struct Outlook {
  Machine machine;
  Workload workload;
};

/// Pinned memory takes page tables on the device. A job that the device can only just hold gives up
/// some RAM for that room, or else more RAM would make it fit less.
struct Unpinned {
  std::uint64_t host_bytes = 0;
  std::uint64_t device_bytes = 0;

  /// Takes what an attempt needs of each tier, and returns what that counts against the budget.
  TierBytes applied_to(TierBytes needed) const {
    needed[Tier::Host] += host_bytes;
    needed[Tier::Device] -= std::min(needed[Tier::Device], device_bytes);
    return needed;
  }

  bool operator==(const Unpinned&) const = default;
};

struct Attempt {
  int stage = 0;
  std::vector<Placement> placements;  ///< By unit.
  PoolSizes pools;
  TierBytes needed;
  std::uint64_t kept_on_device = 0;
  std::uint64_t given_to_trainer = 0;  ///< Of the device's budget, for those activations.
  Unpinned unpinned;

  bool same_as(const Attempt& other) const {
    return stage == other.stage && pools == other.pools && placements == other.placements;
  }
};

struct Problem {
  const Layout& layout;
  const Config& config;
  const offload::Budget& budget;
  int rank;
  Tuning tuning;
  std::size_t least_leases = 0;

  bool has_hints() const { return config.tokens || config.workload; }

  /// A role that the settings move off the device although this stage does not shard it.
  const RoleSpec* first_unsharded(int stage) const {
    for (const RoleSpec& role : kRoles) {
      const bool offloaded = (config.*role.home).value_or(Tier::Device) != Tier::Device;
      if (offloaded && stage < role.first_sharding_stage) return &role;
    }
    return nullptr;
  }

  MemoryMap map_of(const Attempt& attempt) const {
    return {layout, config, rank, attempt.stage, attempt.placements, attempt.pools};
  }

  TierBytes needs_of(const Attempt& attempt) const {
    TierBytes needed = map_of(attempt).total_bytes;
    needed[Tier::Device] += attempt.given_to_trainer;
    return attempt.unpinned.applied_to(needed);
  }

  std::uint64_t shortfall(const Attempt& attempt, Tier tier) const {
    return attempt.needed[tier] - std::min(attempt.needed[tier], budget.bytes[tier]);
  }

  bool fits(const Attempt& attempt) const {
    return std::ranges::all_of(kTiers, [&](Tier tier) { return shortfall(attempt, tier) == 0; });
  }

  /// With several ranks, one slot stays free to serve a rank that took another path.
  std::size_t weight_leases(const Attempt& attempt) const {
    const std::size_t slots = attempt.pools.weight_slots;
    return slots == 0 ? layout.units() : slots - (layout.ranks() > 1 ? 1 : 0);
  }
};

}  // namespace overspill::detail
