#include "overspill/forecast.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "src/plan/replay.h"

namespace overspill {
namespace detail {
namespace {

int checked_ranks(int ranks) {
  if (ranks >= 1 && ranks <= 4096) return ranks;
  throw ConfigError(fmt::format("A job has 1 to 4096 ranks, not {}.", ranks));
}

Planned plan_on(const Layout& layout, Config config, const Machine& machine) {
  machine.validate();
  const bool on_cpu = machine.gpus == 0;
  if (!on_cpu && layout.ranks() > machine.gpus) {
    throw ConfigError(fmt::format("{} ranks need as many GPUs, and the machine has {}. Use fewer.",
                                  layout.ranks(), machine.gpus));
  }
  if (config.nvme_dirs.empty() && machine.nvme_capacity > 0) config.nvme_dirs = {"the drives"};
  config.validate();
  const offload::Supply supply{{.total_bytes = machine.device_memory,
                                .free_bytes = machine.device_memory,
                                .uses_host_memory = on_cpu},
                               machine.host_memory,
                               machine.nvme_capacity,
                               static_cast<std::uint64_t>(layout.ranks())};
  Planned planned = make_plan(layout, config, offload::make_budget(config, supply), 0);
  planned.plan.device = on_cpu ? "cpu" : "cuda";
  return planned;
}

void require_sensible(const Workload& workload, const Layout& layout) {
  bool sensible = workload.accumulate >= 1 && !workload.calls.empty();
  for (const UnitCall& call : workload.calls) {
    layout.unit(call.unit);
    sensible = sensible && call.forward_flops >= 0 && call.backward_flops >= 0 &&
               std::isfinite(call.forward_flops + call.backward_flops);
  }
  if (!sensible) {
    throw ConfigError("A workload needs calls, flops of 0 or more, and accumulate of 1 or more.");
  }
}

}  // namespace
}  // namespace detail

Workload Workload::dense(const ModelSpec& model, std::uint64_t tokens) {
  Workload workload;
  for (std::size_t unit = 0; unit < model.size(); ++unit) {
    double flops = 0;
    for (const TensorSpec& tensor : model[unit].tensors) {
      flops += 2 * static_cast<double>(tensor.elements()) * static_cast<double>(tokens);
    }
    workload.calls.push_back({unit, flops, 3 * flops});
  }
  return workload;
}

std::array<StageBytes, 4> bytes_by_stage(const ModelSpec& model, const Config& config, int ranks) {
  const detail::Layout layout(model, detail::checked_ranks(ranks));
  detail::ByRole<std::uint64_t> ours;
  detail::ByRole<std::uint64_t> textbook;
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) {
      for (const auto& plane :
           detail::planes_of({tensor.dtype, tensor.trainable, config.gradient_dtype})) {
        ours[plane.role] += tensor.elements() * plane.width();
      }
      // The textbook has a whole fp32 master in place of a remainder.
      for (const auto& plane : detail::planes_of({tensor.dtype, tensor.trainable})) {
        const bool is_master = plane.plane == detail::Plane::Remainder;
        textbook[plane.role] += tensor.elements() * (is_master ? sizeof(float) : plane.width());
      }
    }
  }
  std::array<StageBytes, 4> stages;
  for (int stage = 0; stage < 4; ++stage) {
    StageBytes& row = stages.at(stage) = {stage};
    for (const detail::RoleSpec& spec : detail::kRoles) {
      const bool sharded = stage >= spec.first_sharding_stage;
      const std::uint64_t sharers = sharded ? ranks : 1;
      row.textbook_bytes += textbook[spec.role] / sharers;
      row.bytes += ours[spec.role] / sharers;
      row.least_bytes += sharded ? 0 : ours[spec.role];
    }
  }
  return stages;
}

Plan plan_for(const ModelSpec& model, const Config& config, const Machine& machine, int ranks) {
  return detail::plan_on(detail::Layout(model, detail::checked_ranks(ranks)), config, machine).plan;
}

Forecast forecast(const ModelSpec& model, const Config& config, const Machine& machine, int ranks,
                  const Workload& workload) {
  const detail::Layout layout(model, detail::checked_ranks(ranks));
  detail::require_sensible(workload, layout);
  const detail::Planned planned = detail::plan_on(layout, config, machine);
  detail::Replay replay(layout, planned, machine, workload);
  // Micro-batches between the first and the last are all alike.
  constexpr int kMostReplayed = 3;
  detail::Activity step = replay.steady_step(std::min(workload.accumulate, kMostReplayed));
  if (const int more = workload.accumulate - kMostReplayed; more > 0) {
    step.add(replay.steady_step(kMostReplayed + 1).add(step, -1), more);
  }

  Forecast result{planned.plan, step.seconds, replay.compute_seconds(), step.stalls_by_cause(),
                  step.busy_by_lane(1)};
  const auto chief = std::max_element(result.stall_seconds.begin(), result.stall_seconds.end(),
                                      [](auto& a, auto& b) { return a.second < b.second; });
  result.bottleneck = chief->second < 0.1 * step.seconds ? "compute" : chief->first;
  const double moved = step.bytes[static_cast<std::size_t>(detail::Lane::Disk)];
  result.nvme_read_bytes = std::llround((moved - step.disk_written_bytes) * ranks);
  result.nvme_written_bytes = std::llround(step.disk_written_bytes * ranks);
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) {
      result.checkpoint_bytes +=
          tensor.elements() * bytes_in(detail::saved_planes_of(tensor.dtype, tensor.trainable));
    }
  }
  return result;
}

}  // namespace overspill
