#pragma once

#include <functional>

#include "overspill/plan.h"
#include "src/plan/attempt.h"

namespace overspill::detail {

/// Why this stage and placement.
/// `lowest_stage` is the first at which `auto` needs to offload nothing, or else the last.
std::string explain_choice(const Problem& problem, const Attempt& attempt, const Plan& plan,
                           int lowest_stage);

using FitsWith = std::function<bool(const Config&)>;

/// Each tier that is short and what would make up for it, and then other settings that fit.
std::string explain_misfit(const Problem& problem, const Attempt& attempt, const FitsWith& fits);

}  // namespace overspill::detail
