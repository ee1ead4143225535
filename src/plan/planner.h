#pragma once

#include "offload/budget.h"
#include "overspill/plan.h"
#include "src/state/memory_map.h"

namespace overspill::detail {

/// Sizes that users never set, and tests do. The defaults leave them to the planner.
struct Tuning {
  std::uint64_t tile_elements = 0;
  bool smallest_pools = false;
};

struct Planned {
  Plan plan;
  MemoryMap map;
};

/// Picks the stage, each plane's home and the pools. It looks at nothing but its arguments, so
/// ranks that share a budget agree. Throws CapacityError with a setting that would fit.
Planned make_plan(const Layout& layout, const Config& config, const offload::Budget& budget,
                  int rank, const Tuning& tuning = {});

}  // namespace overspill::detail
