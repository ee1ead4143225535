// `auto` against placements by hand, on the virtual clock.

#include <fmt/core.h>

#include <cmath>
#include <random>

#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

/// A job whose state takes between half and twenty times the GPUs' memory.
struct SampledJob {
  explicit SampledJob(unsigned seed) : random(seed) {
    const auto blocks = static_cast<int>(between(8, 24));
    const double block = between(2e7, 2e8);
    const auto add = [&](double count) {
      const TensorSpec tensor{
          std::to_string(model.size()), {static_cast<std::uint64_t>(count)}, DType::BFloat16};
      model.push_back({"unit", {tensor}});
    };
    add(block * between(0.5, 2));
    for (int i = 0; i < blocks; ++i) add(block);
    add(block * between(0.5, 2));
    workload = Workload::dense(model, static_cast<std::uint64_t>(between(512, 16384)));
    workload.accumulate = random() % 3 == 0 ? static_cast<int>(between(2, 16)) : 1;
    workload.clips = random() % 4 != 0;

    machine.gpus = 1 << random() % 4;
    const double state = 14 * block * (blocks + 2);
    machine.device_memory =
        static_cast<std::uint64_t>(24 * block + state / machine.gpus * between(0.05, 2));
    machine.device_tflops = between(100, 600);
    machine.pcie_bandwidth = between(12e9, 50e9);
    machine.pcie_duplex_bandwidth = machine.pcie_bandwidth * between(1.2, 2);
    machine.fabric_bandwidth = between(10e9, 400e9);
    machine.host_memory = static_cast<std::uint64_t>(state * between(0.3, 2));
    machine.host_bandwidth = machine.gpus * between(25e9, 80e9);
    machine.adam_parameters_per_second = machine.host_bandwidth / between(26, 60);
    machine.nvme_capacity = std::uint64_t{1} << 44;
    machine.nvme_read = machine.gpus * between(2e9, 12e9);
    machine.nvme_write = machine.nvme_read * between(0.4, 0.9);
  }

  /// Evenly on a logarithmic scale.
  double between(double least, double most) {
    return least * std::pow(most / least, static_cast<double>(random()) / std::mt19937::max());
  }

  std::mt19937 random;
  ModelSpec model;
  Workload workload;
  Machine machine;
};

/// Tries `count` placements by hand, in which each setting is fixed or left on `auto` by chance.
void expect_none_much_faster(unsigned seed, int count) {
  SampledJob job(seed);
  const auto predict = [&](Config config) {
    config.activation_memory = 0;
    return forecast(job.model, config, job.machine, job.machine.gpus, job.workload);
  };
  const Forecast automatic = predict({});
  for (int tried = 0; tried < count;) {
    Config config{.nvme_dirs = {"drive"}};
    std::string flags;
    const auto choose = [&](const char* name, const std::vector<const char*>& values) {
      const char* value = values[job.random() % values.size()];
      config.set(name, value);
      flags += fmt::format(" {}={}", name, value);
    };
    choose("stage", {"auto", "auto", "1", "2", "3"});
    for (const char* role : {"weights", "gradients", "optimizer"}) {
      choose(role, {"auto", "auto", "auto", "device", "device", "host", "host", "nvme"});
    }
    choose("update", {"auto", "auto", "host", "device"});
    choose("write_moments", {"auto", "auto", "forward", "backward"});
    try {
      const Forecast by_hand = predict(config);
      ++tried;
      EXPECT_LE(automatic.step_seconds, 1.03 * by_hand.step_seconds)
          << "seed " << seed << ":" << flags << "\n"
          << by_hand.plan.reason << "\n"
          << by_hand.plan.describe() << "\nauto: " << automatic.plan.reason << "\n"
          << automatic.plan.describe();
    } catch (const Error&) {
      continue;  // It does not fit, or the stage cannot offload that role.
    }
  }
}

TEST(Search, NoPlacementByHandIsMuchFaster) {
  for (unsigned seed = 0; seed < 5; ++seed) expect_none_much_faster(seed, 3);
}

TEST(Search, DISABLED_NoPlacementByHandIsMuchFasterInALargeSample) {
  for (unsigned seed = 0; seed < 64; ++seed) expect_none_much_faster(seed, 16);
}

}  // namespace
}  // namespace overspill::test
