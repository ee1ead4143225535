#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/config.h"

namespace overspill {

/// A machine, measured or assumed. The device and its links are each GPU's, and the rest is the
/// whole machine's. Rates are in bytes per second. With no GPU, the CPU is the device.
struct Machine {
  std::string note;
  int gpus = 0;
  std::uint64_t device_memory = 0;
  double device_tflops = 0;        ///< What large matrix products reach.
  double device_bandwidth = 2e12;  ///< Of the device's own memory.
  double pcie_bandwidth = 0;       ///< In each direction.
  double fabric_bandwidth = 0;  ///< What a rank sends in a collective. Above PCIe's, it is NVLink.
  std::uint64_t host_memory = 0;
  double host_bandwidth = 0;
  double adam_parameters_per_second = 0;  ///< In bf16.
  std::uint64_t nvme_capacity = 0;
  double nvme_read = 0;  ///< Reads and writes share the drives' time.
  double nvme_write = 0;
  double pcie_duplex_bandwidth = 0;  ///< Both directions together. Zero means twice one direction.
  double nvme_latency = 100e-6;      ///< Seconds that a transfer takes beyond its bytes.
  double host_cores = 0;             ///< Zero means a guess from Adam's rate.

  /// Reads a machine file, whose keys are these names. Throws ConfigError, naming the key.
  static Machine from_json(std::string_view json);
  std::string to_json() const;

  /// Throws ConfigError if a figure that such a machine needs is missing.
  void validate() const;
};

/// Something about this machine that offload depends on.
struct Check {
  std::string name;
  bool fine = true;
  std::string text;  ///< What was found, with the remedy unless it is fine.
};

struct Probe {
  /// Without `device_tflops` and `fabric_bandwidth`, which depend on the trainer's libraries.
  Machine machine;
  std::vector<Check> checks;
};

/// Whether this process is meant to have a GPU, even if CUDA cannot use it. `device=auto` takes the
/// CPU only where this is false.
bool has_gpu();

/// The rates that an engine with these settings plans with here: those of `config.machine`, or else
/// nominal ones for this kind of GPU and number of cores. An engine on several GPUs times its
/// fabric and takes the nearest nominal one, for which `measured_fabric` stands here.
Machine assumed_machine(const Config& config, double measured_fabric = 0);

enum class Effort : std::uint8_t { Quick, Thorough };

/// Measures this machine, with the device and the drives that `config` names.
Probe probe(const Config& config, Effort effort = Effort::Thorough);

}  // namespace overspill
