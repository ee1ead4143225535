#include "src/plan/assumptions.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "offload/machine.h"
#include "overspill/error.h"
#include "src/settings/json.h"

namespace overspill {
namespace detail {
namespace {

constexpr std::uint64_t kUsualTokens = 4096;
constexpr std::uint64_t kMostKeptBytes = std::uint64_t{1} << 44;

struct NominalGpu {
  int generation;
  double tflops, memory, pcie, fabric;
};

/// Round figures for an A100, an H100 and a B200. Any other GPU is taken for a workstation's.
constexpr std::array kNominalGpus{NominalGpu{8, 180, 1.7e12, 24e9, 200e9},
                                  NominalGpu{9, 550, 3e12, 45e9, 350e9},
                                  NominalGpu{10, 1200, 6.5e12, 45e9, 700e9}};
constexpr NominalGpu kWorkstationGpu{0, 130, 0.8e12, 22e9, 10e9};

/// Slower fabrics than a server's: PCIe through the host, PCIe between peers, and an NVLink bridge.
constexpr std::array kSlowerFabrics{10e9, 22e9, 60e9};

NominalGpu nominal_gpu(const offload::DeviceInfo& device) {
  // Generation 8's later revisions are the RTX 30 and 40 series, the A40, the A6000 and the L40S.
  if (device.generation == 8 && device.revision > 0) return kWorkstationGpu;
  const auto* found = std::ranges::find(kNominalGpus, device.generation, &NominalGpu::generation);
  return found != kNominalGpus.end() ? *found : kWorkstationGpu;
}

/// Rounds a measurement to one of a few classes, so that its noise does not change the plan.
double class_of_fabric(double measured, double nominal) {
  const auto distance = [&](double rate) { return std::abs(std::log(rate / measured)); };
  return std::ranges::min(std::ranges::min(kSlowerFabrics, {}, distance), nominal, {}, distance);
}

Machine nominal_machine(const Config& config, const offload::DeviceInfo& device, double cores) {
  const double memory = std::min(450e9, 20e9 + 2.2e9 * cores);
  const double drives = std::max(1.0, static_cast<double>(config.nvme_dirs.size()));
  const NominalGpu gpu = device.uses_host_memory ? NominalGpu{0, 0.05 * cores, memory, 10e9, 1e9}
                                                 : nominal_gpu(device);
  return {.note = "Nominal rates, not measurements.",
          .gpus = device.uses_host_memory ? 0 : 1,
          .device_memory = device.total_bytes,
          .device_tflops = gpu.tflops,
          .device_bandwidth = gpu.memory,
          .pcie_bandwidth = gpu.pcie,
          .fabric_bandwidth = gpu.fabric,
          .host_memory = offload::available_memory(),
          .host_bandwidth = memory,
          .adam_parameters_per_second = memory / 32,
          .nvme_read = 6e9 * drives,
          .nvme_write = 3.25e9 * drives,
          .host_cores = cores};
}

/// A guess at what a dense layer keeps: its input, which is as wide as its first matrix.
std::uint64_t input_bytes(const UnitSpec& unit, std::uint64_t tokens) {
  const auto matrix =
      std::ranges::find_if(unit.tensors, [](auto& t) { return t.shape.size() > 1; });
  const TensorSpec& tensor = matrix == unit.tensors.end() ? unit.tensors.front() : *matrix;
  const std::uint64_t width =
      tensor.shape.size() > 1 ? tensor.shape.back() : std::llround(std::sqrt(tensor.elements()));
  return tokens * width * std::max(size_of(tensor.dtype), size_of(DType::BFloat16));
}

}  // namespace

Machine rates_to_plan_with(const Config& config, const offload::DeviceInfo& device,
                           std::size_t cores, double measured_fabric) {
  Machine nominal = nominal_machine(config, device, static_cast<double>(cores));
  if (measured_fabric > 0 && !device.uses_host_memory) {
    nominal.fabric_bandwidth = class_of_fabric(measured_fabric, nominal.fabric_bandwidth);
  }
  if (config.machine.empty()) return nominal;
  Machine given;
  try {
    given = Machine::from_json(read_small_file(config.machine, kLongestSettings));
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("In '{}': {}", config.machine.string(), error.what()));
  } catch (const Error& error) {
    throw ConfigError(
        fmt::format("Cannot read the machine file '{}': {}. 'overspill probe --json' writes one.",
                    config.machine.string(), error.what()));
  }
  return completed(given, nominal);
}

Machine completed(Machine given, const Machine& other) {
  given.validate();
  for (const auto rate : {&Machine::fabric_bandwidth, &Machine::nvme_read, &Machine::nvme_write}) {
    if (given.*rate == 0) given.*rate = other.*rate;
  }
  return given;
}

bool is_for_muon(const TensorSpec& tensor, Algorithm algorithm) {
  return algorithm == Algorithm::Muon && tensor.is_block_matrix && tensor.shape.size() >= 2 &&
         tensor.elements() > 0;
}

Workload workload_to_plan_for(const Config& config, const Layout& layout) {
  const std::uint64_t tokens = config.tokens.value_or(kUsualTokens);
  Workload workload = config.workload ? *config.workload : Workload::dense(layout.model(), tokens);
  if (!config.workload) workload.accumulate = config.accumulate.value_or(1);
  require_sensible(workload, layout);
  for (const TensorId id : trainable_tensors(layout.model())) {
    if (!is_for_muon(layout.tensor(id), config.algorithm)) continue;
    // Muon runs after backward, with about seven fp32 copies of a tensor on the device.
    workload.clips = true;
    const std::uint64_t copies = 7 * sizeof(float) * layout.tensor(id).elements();
    if (workload.working_bytes > 0)
      workload.working_bytes = std::max(workload.working_bytes, copies);
  }
  const bool must_move = config.activations.value_or(Tier::Device) != Tier::Device;
  const bool told = std::ranges::any_of(workload.calls, [](auto& c) { return c.kept_bytes > 0; });
  if (told || !(must_move || (config.tokens && !config.workload))) return workload;
  for (UnitCall& call : workload.calls)
    call.kept_bytes = input_bytes(layout.unit(call.unit), tokens);
  return workload;
}

int most_in_lockstep(const Config& config, const Workload& workload) {
  // In Python, each micro-batch of a group has a thread.
  constexpr int kMost = 256;
  return config.tokens || config.workload ? std::min(workload.accumulate, kMost) : 1;
}

std::uint64_t most_to_pin(const Config& config, const Layout& layout) {
  // A master weight, two moments, a gradient and a kept one, each in fp32.
  constexpr std::uint64_t kTrainedBytes = 5 * sizeof(float);
  std::uint64_t bytes = 0;
  for (const Flat& flat : layout.flats()) {
    bytes += flat.elements * (flat.trainable ? kTrainedBytes : size_of(flat.dtype));
  }
  const Workload workload = workload_to_plan_for(config, layout);
  const int group = config.lockstep.value_or(most_in_lockstep(config, workload));
  for (const UnitCall& call : workload.calls) bytes += call.kept_bytes * group;
  return bytes;
}

void require_sensible(const Workload& workload, const Layout& layout) {
  const auto is_amount = [](double value) { return value >= 0 && std::isfinite(value); };
  bool sensible = workload.accumulate >= 1 && !workload.calls.empty() &&
                  is_amount(workload.seconds_per_fetch) && is_amount(workload.seconds_per_turn) &&
                  workload.waiting_bytes <= kMostKeptBytes;
  for (const UnitCall& call : workload.calls) {
    layout.unit(call.unit);
    if (call.kept_bytes > kMostKeptBytes) {
      throw ConfigError("A call keeps more than 2^44 bytes of activations. Use fewer tokens.");
    }
    for (const double work :
         {call.forward_flops, call.backward_flops, call.forward_bytes, call.backward_bytes}) {
      sensible = sensible && is_amount(work);
    }
  }
  if (!sensible) {
    throw ConfigError(
        "A workload needs calls, flops, bytes and seconds of 0 or more, and accumulate of 1 or "
        "more.");
  }
}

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

}  // namespace overspill
