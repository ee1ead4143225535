#pragma once

#include "overspill/plan.h"
#include "src/plan/attempt.h"

namespace overspill::detail {

/// Why this stage and placement.
std::string explain_choice(const Problem& problem, const Attempt& attempt, const Plan& plan);

/// Each tier that is short, with a setting that would fit.
std::string explain_misfit(const Problem& problem, const Attempt& attempt);

}  // namespace overspill::detail
