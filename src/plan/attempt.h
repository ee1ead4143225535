#pragma once

// What the planner is asked, and the answers that it tries.

#include <algorithm>

#include "offload/budget.h"
#include "src/state/memory_map.h"

namespace overspill::detail {

struct Attempt {
  int stage = 0;
  std::vector<Placement> placements;  ///< By unit.
  PoolSizes pools;
  TierBytes needed;
};

struct Problem {
  const Layout& layout;
  const Config& config;
  const offload::Budget& budget;
  int rank;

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

  std::uint64_t shortfall(const Attempt& attempt, Tier tier) const {
    return attempt.needed[tier] - std::min(attempt.needed[tier], budget.bytes[tier]);
  }
};

}  // namespace overspill::detail
