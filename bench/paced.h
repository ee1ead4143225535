#pragma once

// A pretend GPU whose compute and links are timed waits, so that overlap can be measured with real
// disk I/O and real Adam on a few cores. It moves and computes only the start of each piece, which
// is enough to check the result.

#include "offload/device.h"
#include "overspill/overspill.h"

namespace overspill::bench {

struct PacedJob {
  std::vector<std::uint64_t> units;  ///< bf16 parameters in each.
  Config config;
  double forward_seconds = 0;  ///< Of the whole model.
  double backward = 2;         ///< Times as long.
  double link = 8e9;           ///< Bytes per second, each way.
  double duplex = 0;           ///< Both ways together. Zero means no such limit.
  double device_bandwidth = 500e9;
  int accumulate = 1;
  bool clips = true;
  bool synchronises = false;     ///< With its stream after each unit, as a bad trainer would.
  int threads = 0;               ///< Of the host's Adam. Zero means every core.
  Machine assumed;               ///< The host's rates that the engine plans with.
  std::uint64_t kept_bytes = 0;  ///< Of activations, in each unit.
};

class PacedMemory;

class PacedTrainer {
 public:
  explicit PacedTrainer(PacedJob job);

  void step();

  /// The mean of some steps, after one that leaves them its pending work.
  double steady_step_seconds(int steps);

  /// `host` has the measured rates, and the device's are filled in.
  Forecast predict(Machine host) const;

  /// Throws unless each unit's first weight is where the steps so far should have taken it.
  void verify();

  PacedJob& job() { return job_; }
  Engine& engine() { return engine_; }

 private:
  void compute(double flops, BFloat16* gradient = nullptr);
  void run_group(std::size_t size, std::span<const Group> step_inside);

  PacedJob job_;
  ModelSpec model_;
  std::shared_ptr<PacedMemory> memory_;
  std::shared_ptr<offload::Device> device_;
  Engine engine_;
  std::vector<std::byte> activations_;
  offload::OwnedStream stream_;
};

}  // namespace overspill::bench
