#pragma once

// What the planner assumes where it has not been told.

#include "offload/device.h"
#include "overspill/machine.h"
#include "src/state/layout.h"

namespace overspill::detail {

/// The rates of `config.machine`, or else nominal ones. A GPU's name does not tell its fabric, so
/// `measured_fabric`, if it is not zero, chooses among a few nominal ones. The same job on the same
/// machine thus gets the same plan. Throws ConfigError if the file is unusable.
Machine rates_to_plan_with(const Config& config, const offload::DeviceInfo& device,
                           std::size_t cores, double measured_fabric = 0);

/// Returns `given`, with any missing rates taken from `other`. A machine of one GPU, or of no
/// drives, leaves out rates that a job may need. Throws ConfigError if `given` is not valid.
Machine completed(Machine given, const Machine& other);

/// `config.workload`, or else dense layers with the hints' tokens and micro-batches. Kept
/// activations are guessed where the settings need them and the workload has none.
Workload workload_to_plan_for(const Config& config, const Layout& layout);

/// The largest group that `lockstep=auto` may choose.
int most_in_lockstep(const Config& config, const Workload& workload);

/// What a rank would pin if all of the job's state and kept activations were in its RAM.
std::uint64_t most_to_pin(const Config& config, const Layout& layout);

/// Throws ConfigError unless the workload is one of this model.
void require_sensible(const Workload& workload, const Layout& layout);

bool is_for_muon(const TensorSpec& tensor, Algorithm algorithm);

}  // namespace overspill::detail
