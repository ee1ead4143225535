#include "overspill/forecast.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "src/engine/passes.h"
#include "src/forecast/virtual_clock.h"
#include "src/plan/planner.h"

namespace overspill {
namespace detail {
namespace {

/// Other ranks that want just what this one wants.
class MirrorControl final : public Control {
 public:
  explicit MirrorControl(int size) : size_(size) {}

  int rank() const override { return 0; }
  int size() const override { return size_; }
  std::vector<std::string> exchange(const std::string& message) override {
    return {static_cast<std::size_t>(size_), message};
  }
  void broadcast(std::span<std::byte>, int) override {}
  std::vector<std::string> part(const std::string&, std::chrono::milliseconds) noexcept override {
    return {};
  }

 private:
  int size_;
};

/// The engine's own schedules, driven by a trainer that only takes time.
class Replay {
 public:
  Replay(const Layout& layout, const Planned& planned, const Machine& machine,
         const Workload& workload)
      : workload_(workload),
        control_(layout.ranks()),
        agreement_(layout.ranks() > 1 ? &control_ : nullptr),
        clock_(machine, layout.ranks()),
        context_(layout, planned.map, clock_, agreement_),
        steps_(context_),
        passes_(context_, steps_, planned.plan.weight_leases),
        groups_{Group{trainable_tensors(layout.model())}} {
    for (std::size_t flat = 0; flat < layout.flats().size(); ++flat) {
      context_.updates.restore(flat, std::vector<std::uint64_t>(layout.flat(flat).members.size()),
                               layout.flat(flat).trainable);
    }
  }

  /// The step before it leaves the work that a steady one would.
  Activity steady_step(int micro_batches) {
    step(micro_batches);
    const Activity before = clock_.activity();
    step(micro_batches);
    return clock_.activity().add(before, -1);
  }

  double compute_seconds() const {
    double flops = 0;
    for (const UnitCall& call : workload_.calls) flops += call.forward_flops + call.backward_flops;
    return clock_.compute_seconds(flops * workload_.accumulate);
  }

 private:
  void step(int micro_batches) {
    const std::vector<UnitCall>& calls = workload_.calls;
    for (int micro = 1; micro <= micro_batches; ++micro) {
      for (const UnitCall& call : calls) use(call.unit, call.forward_flops);
      passes_.end_forward({});
      if (!workload_.clips && micro == micro_batches) steps_.begin(groups_);
      for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
        if (call->backward_reads_weights) {
          use(call->unit, call->backward_flops);
        } else {
          clock_.compute(call->backward_flops);
        }
        submit(call->unit, std::none_of(call + 1, calls.rend(), [&](const UnitCall& earlier) {
                 return earlier.unit == call->unit;
               }));
      }
      passes_.end_backward({});
    }
    if (workload_.clips) steps_.clip(1, {});
    workload_.clips ? steps_.step(groups_, {}) : steps_.finish({});
  }

  void use(std::size_t unit, double flops) {
    const Passes::Fetched fetched = passes_.fetch(unit, {});
    clock_.compute(flops);
    passes_.give_back(fetched);
  }

  void submit(std::size_t unit, bool last) {
    std::vector<bool> used;
    for (const TensorSpec& spec : context_.layout.unit(unit).tensors)
      used.push_back(spec.trainable);
    if (!any_of(used)) return;
    const std::vector<const void*> sources(workload_.copies_gradients ? used.size() : 0, this);
    passes_.open_gradients(unit, {});
    passes_.submit(used, sources, last ? Submission::Last : Submission::MoreMayFollow);
  }

  const Workload& workload_;
  MirrorControl control_;
  Agreement agreement_;
  VirtualClock clock_;
  Context context_;
  Steps steps_;
  Passes passes_;
  std::array<Group, 1> groups_;
};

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
  // Each in the order in which the stages shard them: optimizer, gradients, weights.
  std::array<std::uint64_t, 3> ours{};
  std::array<std::uint64_t, 3> textbook{};
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) {
      const std::uint64_t width = size_of(tensor.dtype);
      const std::uint64_t trained = tensor.trainable ? tensor.elements() : 0;
      ours[0] += trained * (12 - width);
      ours[1] += trained * (config.gradient_dtype == Precision::Float32 ? 4 : width);
      textbook[0] += trained * (16 - 2 * width);
      textbook[1] += trained * width;
      textbook[2] = ours[2] += tensor.elements() * width;
    }
  }
  std::array<StageBytes, 4> stages;
  for (int stage = 0; stage < 4; ++stage) {
    StageBytes& row = stages.at(stage) = {stage};
    for (int plane = 0; plane < 3; ++plane) {
      const std::uint64_t sharers = plane < stage ? ranks : 1;
      row.textbook_bytes += textbook.at(plane) / sharers;
      row.bytes += ours.at(plane) / sharers;
      row.least_bytes += plane < stage ? 0 : ours.at(plane);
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
          tensor.elements() * (tensor.trainable ? 12 : size_of(tensor.dtype));
    }
  }
  return result;
}

}  // namespace overspill
