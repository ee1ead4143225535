#include "overspill/forecast.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "src/plan/assumptions.h"
#include "src/plan/planner.h"
#include "src/plan/replay.h"

namespace overspill {
namespace detail {
namespace {

int checked_ranks(int ranks) {
  if (ranks >= 1 && ranks <= 4096) return ranks;
  throw ConfigError(fmt::format("A job has 1 to 4096 ranks, not {}.", ranks));
}

/// More than a 70B model has on each of eight ranks, so that such a job is replayed exactly.
constexpr std::uint64_t kForecastTiles = 10'000;

/// In a group. Likewise, it is more than 16 micro-batches make in that model.
constexpr std::size_t kForecastCalls = 1500;

/// A job on a machine that is only described.
class PaperJob {
 public:
  PaperJob(const ModelSpec& model, Config config, const Machine& machine, int ranks)
      : layout_(model, checked_ranks(ranks), config.algorithm),
        config_(std::move(config)),
        on_cpu_(machine.gpus == 0) {
    machine.validate();
    if (!on_cpu_ && ranks > machine.gpus) {
      throw ConfigError(fmt::format(
          "{} ranks need as many GPUs, and the machine has {}. Use fewer.", ranks, machine.gpus));
    }
    if (config_.nvme_dirs.empty() && machine.nvme_capacity > 0) config_.nvme_dirs = {"the drives"};
    config_.validate();
    const offload::DeviceInfo device{.total_bytes = machine.device_memory,
                                     .free_bytes = machine.device_memory,
                                     .uses_host_memory = on_cpu_};
    budget_ = offload::make_budget(
        config_,
        {device, machine.host_memory, machine.nvme_capacity, static_cast<std::uint64_t>(ranks)},
        most_to_pin(config_, layout_));
  }

  const Layout& layout() const { return layout_; }
  Problem problem() const { return {layout_, config_, budget_, 0}; }

  Planned plan(const Outlook& outlook) const {
    Planned planned = make_plan(problem(), outlook);
    planned.plan.device = on_cpu_ ? "cpu" : "cuda";
    return planned;
  }

 private:
  Layout layout_;
  Config config_;
  bool on_cpu_;
  offload::Budget budget_;
};

}  // namespace
}  // namespace detail

std::array<StageBytes, 4> bytes_by_stage(const ModelSpec& model, const Config& config, int ranks) {
  const detail::Layout layout(model, detail::checked_ranks(ranks));
  detail::ByRole<std::uint64_t> ours;
  detail::ByRole<std::uint64_t> textbook;
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) {
      const int count = moment_count(tensor, config.algorithm);
      for (const auto& plane : detail::planes_of(
               {tensor.dtype, tensor.trainable, config.gradient_dtype, config.moments, count})) {
        ours[plane.role] += plane.bytes_of(tensor.elements());
      }
      // The textbook has a whole fp32 master in place of a remainder.
      for (const auto& plane : detail::planes_of({tensor.dtype, tensor.trainable, {}, {}, count})) {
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

std::uint64_t checkpoint_bytes(const TensorSpec& tensor, MomentType moments, Algorithm algorithm) {
  return bytes_in(detail::saved_planes_of(tensor.dtype, tensor.trainable, moments,
                                          moment_count(tensor, algorithm)),
                  tensor.elements());
}

Plan plan_for(const ModelSpec& model, const Config& config, const Machine& machine, int ranks) {
  const detail::PaperJob job(model, config, machine, ranks);
  return job.plan({machine, detail::workload_to_plan_for(config, job.layout())}).plan;
}

bool fits(const ModelSpec& model, const Config& config, const Machine& machine, int ranks) {
  const detail::PaperJob job(model, config, machine, ranks);
  return detail::has_plan(job.problem(), detail::workload_to_plan_for(config, job.layout()));
}

Forecast forecast(const ModelSpec& model, const Config& config, const Machine& machine, int ranks,
                  const Workload& workload, const std::optional<Machine>& assumed) {
  Config hinted = config;
  hinted.workload = workload;
  const detail::PaperJob job(model, hinted, machine, ranks);
  const detail::Outlook outlook{machine, detail::workload_to_plan_for(hinted, job.layout())};
  const Machine rates = detail::completed(assumed.value_or(machine), machine);
  const detail::Planned planned = job.plan({rates, outlook.workload});
  const auto members =
      static_cast<int>(std::max<std::size_t>(2, detail::kForecastCalls / workload.calls.size()));
  const detail::Activity step =
      detail::Replay(job.problem(), planned.attempt, outlook, detail::kForecastTiles, members)
          .steady_step();

  Forecast result{planned.plan, step.seconds, detail::compute_seconds(outlook, ranks),
                  step.stalls_by_cause(), step.busy_by_lane(1)};
  const auto chief = std::max_element(result.stall_seconds.begin(), result.stall_seconds.end(),
                                      [](auto& a, auto& b) { return a.second < b.second; });
  result.bottleneck = chief->second < 0.1 * step.seconds ? "compute" : chief->first;
  const double moved = step.bytes[static_cast<std::size_t>(detail::Lane::Disk)];
  result.nvme_read_bytes = std::llround((moved - step.disk_written_bytes) * ranks);
  result.nvme_written_bytes = std::llround(step.disk_written_bytes * ranks);
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) {
      result.checkpoint_bytes += checkpoint_bytes(tensor, config.moments, config.algorithm);
    }
  }
  return result;
}

}  // namespace overspill
