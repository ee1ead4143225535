#pragma once

#include <functional>

#include "overspill/plan.h"
#include "src/plan/placer.h"

namespace overspill::detail {

struct Planned {
  Plan plan;
  MemoryMap map;
  Attempt attempt;
};

/// Gives every rank the recipe of rank 0, which alone calls `choose`.
using ShareRecipe = std::function<Recipe(const std::function<Recipe()>& choose)>;

/// Whether `make_plan` would succeed.
bool has_plan(const Problem& problem, const Workload& workload);

/// Picks the stage, each plane's home, where and when updates run, and the pools. It looks at
/// nothing but its arguments. Throws CapacityError with a setting that would fit.
Planned make_plan(const Problem& problem, const Outlook& outlook, const ShareRecipe& share = {});

}  // namespace overspill::detail
