#pragma once

#include <memory>

#include "kernels/kernels.h"
#include "offload/tiers.h"
#include "overspill/engine.h"
#include "src/devices/devices.h"
#include "src/plan/planner.h"

namespace overspill::detail {

/// What tests and benchmarks replace. The defaults are the product's.
struct Backends {
  std::shared_ptr<offload::Device> device;  ///< Its memory must be host memory.
  std::shared_ptr<kernels::Kernels> device_kernels;
  offload::QueueWrapper wrap_queue;
  Tuning tuning;
  int threads = 0;
  std::chrono::duration<double> grace{5};     ///< See Note [Deadlines].
  std::optional<Machine> machine;             ///< The rates to plan with.
  std::function<void(Recipe&)> amend_recipe;  ///< Overrules the planner. The result must fit.

  Engine open(ModelSpec model, const Config& config, const World& world = {}) const;
};

}  // namespace overspill::detail
