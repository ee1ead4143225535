#pragma once

// The planner's terms: what it is asked, and the answers that it tries.

#include <algorithm>

#include "offload/budget.h"
#include "src/plan/memory_map.h"

namespace overspill::detail {

/// The three placement settings, in the order that `auto` fills a tier.
struct PlaneSetting {
  const char* name;
  std::optional<Tier> Config::*setting;
  Tier Homes::*home;
  bool Replication::*replicated;
  int first_sharding_stage;
  std::uint64_t (*bytes)(const Cells&);
};

inline constexpr std::array kPlanes{
    PlaneSetting{"weights", &Config::weights, &Homes::weights, &Replication::weights, 3,
                 [](const Cells& c) { return footprint(c.weight); }},
    PlaneSetting{"gradients", &Config::gradients, &Homes::gradients, &Replication::gradients, 2,
                 [](const Cells& c) { return footprint(c.gradient); }},
    PlaneSetting{"optimizer", &Config::optimizer, &Homes::optimizer, &Replication::optimizer, 1,
                 [](const Cells& c) { return footprint(c.remainder) + 2 * footprint(c.exp_avg); }},
};

struct Attempt {
  int stage = 0;
  std::vector<Homes> homes;
  PoolSizes pools;
  TierBytes needed;
};

struct Problem {
  const Layout& layout;
  const Config& config;
  const offload::Budget& budget;
  int rank;

  /// A plane that the settings move off the device although this stage does not shard it.
  const PlaneSetting* first_unsharded(int stage) const {
    for (const PlaneSetting& plane : kPlanes) {
      const bool offloaded = (config.*plane.setting).value_or(Tier::Device) != Tier::Device;
      if (offloaded && stage < plane.first_sharding_stage) return &plane;
    }
    return nullptr;
  }

  MemoryMap map_of(const Attempt& attempt) const {
    const Replication replicated = Replication::of(attempt.stage, layout.ranks());
    return {layout, config, rank, replicated, attempt.homes, attempt.pools};
  }

  std::uint64_t shortfall(const Attempt& attempt, Tier tier) const {
    return attempt.needed[tier] - std::min(attempt.needed[tier], budget.bytes[tier]);
  }
};

}  // namespace overspill::detail
