#pragma once

// Turns a recipe into a placement.

#include "src/plan/recipe.h"

namespace overspill::detail {

/// The recipe that obeys the settings and makes no optional copies.
Recipe plainest_recipe(const Config& config, int stage, Spill spill, const KeptActivations& kept);

/// Has the roomiest pools that fit. If none do, it has the smallest and does not fit.
Attempt follow(const Problem& problem, const Recipe& recipe);

}  // namespace overspill::detail
