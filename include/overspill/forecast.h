#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "overspill/machine.h"
#include "overspill/model.h"
#include "overspill/plan.h"
#include "overspill/workload.h"

namespace overspill {

/// A prediction of one step, made by replaying the engine's schedule on a virtual clock.
struct Forecast {
  Plan plan;
  double step_seconds = 0;
  double compute_seconds = 0;                   ///< What the trainer alone would take.
  std::map<std::string, double> stall_seconds;  ///< By cause, as in `Stats`.
  std::map<std::string, double> busy_seconds;   ///< By lane, as in `Report`.
  std::string bottleneck;                       ///< "compute", unless a cause stalls it by 10%.
  std::uint64_t nvme_read_bytes = 0;            ///< Of all ranks together, as are the next two.
  std::uint64_t nvme_written_bytes = 0;
  std::uint64_t checkpoint_bytes = 0;
};

/// The training state on each GPU, with no offload.
struct StageBytes {
  int stage = 0;
  std::uint64_t textbook_bytes = 0;  ///< With a separate fp32 copy of bf16 weights.
  std::uint64_t bytes = 0;
  std::uint64_t least_bytes = 0;  ///< What no number of ranks would reduce.
};

std::array<StageBytes, 4> bytes_by_stage(const ModelSpec& model, const Config& config, int ranks);

/// The bytes that a checkpoint holds for the tensor: its weights and, if it is trainable, its
/// optimizer state.
std::uint64_t checkpoint_bytes(const TensorSpec& tensor, MomentType moments,
                               Algorithm algorithm = Algorithm::AdamW);

/// The plan that an engine would make there, if it were given that machine's rates. The machine's
/// drives count as `nvme_dirs`. Throws CapacityError as the engine would.
Plan plan_for(const ModelSpec& model, const Config& config, const Machine& machine, int ranks);

/// Whether `plan_for` would find a plan. It is much quicker.
bool fits(const ModelSpec& model, const Config& config, const Machine& machine, int ranks);

/// Plans for this workload, whatever the hints in `config` say, and predicts a step. Give `assumed`
/// for an engine that plans with other rates than the machine's true ones.
Forecast forecast(const ModelSpec& model, const Config& config, const Machine& machine, int ranks,
                  const Workload& workload, const std::optional<Machine>& assumed = {});

}  // namespace overspill
