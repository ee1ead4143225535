#pragma once

#include "src/plan/attempt.h"

namespace overspill::detail {

struct Estimate {
  double seconds = 0;  ///< Of a step in which every pass takes as long as its busiest resource.
  double work = 0;     ///< The seconds of all resources together.
  double drive_seconds = 0;
};

/// Takes a hundredth of a replay's time, and tells which attempts deserve one. It leaves out
/// waiting and latency, so it is optimistic.
Estimate estimate(const Problem& problem, const Attempt& attempt, const Outlook& outlook);

}  // namespace overspill::detail
