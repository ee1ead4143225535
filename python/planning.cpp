#include "conversions.h"

namespace overspill::python {
namespace {

using CallRow = std::tuple<std::size_t, double, double, bool, std::uint64_t, double, double, bool>;

/// `Workload::waiting_bytes` and `seconds_per_turn`.
using Turns = std::pair<std::uint64_t, double>;

/// From `bench/run overhead`.
constexpr double kPythonSecondsPerFetch = 230e-6;

/// PyTorch launches about fifty kernels for a transformer block, and half as many for a part of
/// one.
constexpr double kLaunchSecondsOfABlock = 50 * 10e-6;

Workload workload_of(const std::vector<CallRow>& calls, int accumulate, bool clips,
                     std::uint64_t working_bytes, const Turns& turns) {
  Workload workload{{},          accumulate,  clips, true, kPythonSecondsPerFetch, working_bytes,
                    turns.first, turns.second};
  for (const CallRow& call : calls) {
    workload.calls.push_back(std::apply([](auto... fields) { return UnitCall{fields...}; }, call));
  }
  for (const UnitCall& call : workload.calls) {
    workload.seconds_per_fetch += kLaunchSecondsOfABlock * (call.continues_block ? 0.5 : 1) /
                                  static_cast<double>(calls.size());
  }
  return workload;
}

void bind_plan(nb::module_& m) {
  nb::class_<Plan> plan(m, "Plan",
                        "What the engine decided. Bytes are those of one rank, by tier.");
  plan.def_ro("stage", &Plan::stage)
      .def_ro("lockstep", &Plan::lockstep)
      .def_ro("ranks", &Plan::ranks)
      .def_ro("device", &Plan::device)
      .def_ro("reason", &Plan::reason)
      .def_ro("parameters", &Plan::parameters)
      .def_ro("trainable_parameters", &Plan::trainable_parameters)
      .def_ro("activation_bytes", &Plan::activation_bytes)
      .def_ro("device_updated_bytes", &Plan::device_updated_bytes)
      .def_ro("late_moment_bytes", &Plan::late_moment_bytes)
      .def_ro("_activation_page_bytes", &Plan::activation_page_bytes)
      .def_ro("_weight_leases", &Plan::weight_leases)
      .def_prop_ro("state_bytes",
                   [](const Plan& self) {
                     TierBytes bytes;
                     for (const Tier tier : kTiers) bytes[tier] = self.state_bytes(tier);
                     return by_tier(bytes);
                   })
      .def("__repr__", &Plan::describe);
  for (const auto& [name, member] : {std::pair{"weight_bytes", &Plan::weight_bytes},
                                     {"gradient_bytes", &Plan::gradient_bytes},
                                     {"optimizer_bytes", &Plan::optimizer_bytes},
                                     {"kept_activation_bytes", &Plan::kept_activation_bytes},
                                     {"total_bytes", &Plan::total_bytes},
                                     {"budget_bytes", &Plan::budget_bytes}}) {
    plan.def_prop_ro(name, [member = member](const Plan& self) { return by_tier(self.*member); });
  }
}

void bind_machine(nb::module_& m) {
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const Machine&>())
      .def_static("from_json",
                  [](const nb::bytes& json) {
                    return Machine::from_json({json.c_str(), json.size()});
                  })
      .def("to_json", &Machine::to_json)
      .def_rw("note", &Machine::note)
      .def_ro("gpus", &Machine::gpus)
      .def_rw("device_memory", &Machine::device_memory)
      .def_rw("device_tflops", &Machine::device_tflops)
      .def_rw("device_bandwidth", &Machine::device_bandwidth)
      .def_ro("pcie_bandwidth", &Machine::pcie_bandwidth)
      .def_ro("pcie_duplex_bandwidth", &Machine::pcie_duplex_bandwidth)
      .def_rw("fabric_bandwidth", &Machine::fabric_bandwidth)
      .def_rw("host_memory", &Machine::host_memory)
      .def_ro("host_bandwidth", &Machine::host_bandwidth)
      .def_ro("adam_parameters_per_second", &Machine::adam_parameters_per_second)
      .def_ro("nvme_capacity", &Machine::nvme_capacity)
      .def_ro("nvme_read", &Machine::nvme_read)
      .def_ro("nvme_write", &Machine::nvme_write)
      .def_ro("nvme_latency", &Machine::nvme_latency);
  m.def("assumed_machine", &assumed_machine, nb::arg(), nb::arg() = 0.0, Unlocked());
  m.def(
      "probe",
      [](const Config& config, bool quick) {
        const Probe found = probe(config, quick ? Effort::Quick : Effort::Thorough);
        std::vector<std::tuple<std::string, bool, std::string>> checks;
        checks.reserve(found.checks.size());
        for (const auto& [name, fine, text] : found.checks) checks.emplace_back(name, fine, text);
        return std::pair(found.machine, checks);
      },
      Unlocked());
}

void bind_forecast(nb::module_& m) {
  nb::class_<Forecast>(m, "Forecast")
      .def_ro("plan", &Forecast::plan)
      .def_ro("step_seconds", &Forecast::step_seconds)
      .def_ro("compute_seconds", &Forecast::compute_seconds)
      .def_ro("stall_seconds", &Forecast::stall_seconds)
      .def_ro("bottleneck", &Forecast::bottleneck)
      .def_ro("nvme_written_bytes", &Forecast::nvme_written_bytes)
      .def_ro("checkpoint_bytes", &Forecast::checkpoint_bytes);
  m.def(
      "forecast",
      [](const std::vector<UnitRow>& model, const Config& config, const Machine& machine, int ranks,
         const std::vector<CallRow>& calls, int accumulate, bool clips, const Machine& assumed,
         std::uint64_t working_bytes, const Turns& turns) {
        return forecast(model_of(model), config, machine, ranks,
                        workload_of(calls, accumulate, clips, working_bytes, turns), assumed);
      },
      Unlocked());
  m.def("set_workload", [](Config& config, const std::vector<CallRow>& calls, int accumulate,
                           bool clips, std::uint64_t working_bytes, const Turns& turns) {
    config.workload = workload_of(calls, accumulate, clips, working_bytes, turns);
  });
  m.def(
      "plan_for",
      [](const std::vector<UnitRow>& model, const Config& config, const Machine& machine,
         int ranks) { return plan_for(model_of(model), config, machine, ranks); },
      Unlocked());
  m.def(
      "fits",
      [](const std::vector<UnitRow>& model, const Config& config, const Machine& machine,
         int ranks) { return fits(model_of(model), config, machine, ranks); },
      Unlocked());
  m.def("fewest_slots", [](int ranks) {
    const SlotCounts slots = fewest_slots(ranks);
    return std::pair(slots.weights, slots.gradients);
  });
  m.def("moment_count", [](const Config& config, bool is_block_matrix) {
    return moment_count({.is_block_matrix = is_block_matrix}, config.algorithm);
  });
  m.def("trained_checkpoint_bytes", [](std::uint64_t elements, DType dtype, const Config& config) {
    return checkpoint_bytes({.shape = {elements}, .dtype = dtype}, config.moments,
                            config.algorithm);
  });
  m.def("bytes_by_stage", [](const std::vector<UnitRow>& model, const Config& config, int ranks) {
    std::vector<std::map<std::string, std::uint64_t>> rows;
    for (const StageBytes& row : bytes_by_stage(model_of(model), config, ranks)) {
      rows.push_back({{"stage", row.stage},
                      {"textbook_bytes", row.textbook_bytes},
                      {"bytes", row.bytes},
                      {"least_bytes", row.least_bytes}});
    }
    return rows;
  });
}

}  // namespace

void bind_planning(nb::module_& m) {
  bind_plan(m);
  bind_machine(m);
  bind_forecast(m);
}

}  // namespace overspill::python
