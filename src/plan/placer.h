#pragma once

// Turns a recipe into a placement.

#include "src/plan/recipe.h"

namespace overspill::detail {

/// The recipe that obeys the settings and makes no optional copies.
Recipe plainest_recipe(const Config& config, int stage, Spill spill, const KeptActivations& kept);

/// Returns the recipe's placement with the largest pools that fit. If none fit, it has the smallest
/// pools, and `Problem::fits` is false for it.
Attempt follow(const Problem& problem, const Recipe& recipe);

}  // namespace overspill::detail
