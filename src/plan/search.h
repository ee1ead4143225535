#pragma once

#include "src/plan/recipe.h"

namespace overspill::detail {

/// Replays promising recipes on the virtual clock, and returns the fastest. Within 3% of that, it
/// prefers less traffic on the drives, then no lockstep, less offload, and the lower stage.
/// `starts` has a recipe that fits for each stage that may be chosen, lowest first. `in_lockstep`
/// has the same for each larger group that may be chosen, largest first. The result depends on
/// nothing but the arguments.
Recipe fastest_recipe(const Problem& problem, const Outlook& outlook,
                      const std::vector<Recipe>& starts,
                      const std::vector<std::vector<Recipe>>& in_lockstep);

}  // namespace overspill::detail
