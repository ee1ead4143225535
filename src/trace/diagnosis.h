#pragma once

#include "overspill/machine.h"
#include "overspill/plan.h"
#include "overspill/report.h"
#include "src/graph/meter.h"
#include "src/state/memory_map.h"

namespace overspill::detail {

/// Without a machine, links are compared with the least that is usual.
Report make_report(const Activity& window, const Layout& layout, const MemoryMap& map,
                   const Plan& plan, const std::optional<Machine>& assumed);

}  // namespace overspill::detail
