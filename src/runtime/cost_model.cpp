#include "src/runtime/cost_model.h"

#include <algorithm>
#include <cmath>

namespace overspill::detail {
namespace {

constexpr double kLaunchSeconds = 10e-6;
constexpr double kSchedulingSeconds = 3e-6;
constexpr double kExchangeSeconds = 50e-6;
constexpr double kExchangeSecondsForEachRank = 15e-6;
constexpr double kCoresOfACopy = 0.25;

}  // namespace

CostModel::CostModel(const Machine& machine, int ranks, Resolution resolution)
    : machine_(machine), ranks_(ranks), resolution_(resolution) {
  if (machine.pcie_duplex_bandwidth == 0) {
    machine_.pcie_duplex_bandwidth = 2 * machine.pcie_bandwidth;
  }
}

double CostModel::real_operations(const TaskGraph::Task& task) const {
  // Work that stays on the device is not cut into tiles.
  if (task.lane >= Lane::Compute && !in_background(task.urgency)) return 1;
  const double tiles = static_cast<double>(task.bytes) / sizeof(BFloat16) /
                       static_cast<double>(resolution_.real_tile_elements);
  return std::clamp(std::ceil(tiles), 1.0, static_cast<double>(resolution_.coarseness));
}

Cost CostModel::through_host(double bytes, double seconds, double cores) const {
  return {seconds, bytes * ranks_ / machine_.host_bandwidth / seconds, cores};
}

double CostModel::adam_bandwidth() const {
  static const auto kAdamBytes = static_cast<double>(update_traffic(DType::BFloat16));
  return kAdamBytes * machine_.adam_parameters_per_second;
}

Cost CostModel::of(const TaskGraph::Task& task) const {
  const auto bytes = static_cast<double>(task.bytes);
  const double launch = kLaunchSeconds * real_operations(task);
  double on_cores = bytes * ranks_ / machine_.host_bandwidth;
  if (const auto* update = std::get_if<Update>(&task.operation)) {
    const auto saved = static_cast<double>(traffic_saved(update->planes, update->pass));
    on_cores = (bytes + saved) * ranks_ / adam_bandwidth();
  }
  if (task.lane == Lane::Host) return through_host(bytes, launch + on_cores, 1);
  if (task.lane == Lane::Compute) {
    return on_device(launch + (on_gpu() ? bytes / machine_.device_bandwidth : on_cores));
  }
  if (task.lane == Lane::Collectives) {
    return on_device(launch + bytes * (ranks_ - 1) / ranks_ / machine_.fabric_bandwidth);
  }
  Cost copy =
      through_host(bytes, launch + bytes / machine_.pcie_bandwidth, on_gpu() ? 0 : kCoresOfACopy);
  copy.link = bytes / machine_.pcie_duplex_bandwidth / copy.seconds;
  return copy;
}

Cost CostModel::on_drive(const TaskGraph::Task& task, std::uint64_t bytes,
                         std::size_t drives) const {
  const bool reads = std::get<Move>(task.operation).from.tier == Tier::Nvme;
  const double with_all_drives =
      kLaunchSeconds * real_operations(task) +
      static_cast<double>(task.bytes) * ranks_ / (reads ? machine_.nvme_read : machine_.nvme_write);
  const double part = static_cast<double>(bytes) / static_cast<double>(task.bytes);
  return through_host(static_cast<double>(bytes),
                      with_all_drives * part * static_cast<double>(drives), 0);
}

Cost CostModel::checksums(const TaskGraph::Task& task) const {
  const auto bytes = static_cast<double>(task.bytes);
  return through_host(bytes, bytes * ranks_ / machine_.host_bandwidth, 1);
}

Cost CostModel::compute(double flops) const {
  return on_device(flops / (machine_.device_tflops * 1e12) * (on_gpu() ? 1 : ranks_));
}

Cost CostModel::pack(double bytes) const {
  return on_device(bytes /
                   (on_gpu() ? machine_.device_bandwidth : machine_.host_bandwidth / ranks_));
}

double CostModel::scheduling_seconds(const TaskGraph::Task& task) const {
  return kSchedulingSeconds * real_operations(task);
}

double CostModel::exchange_seconds() const {
  return kExchangeSeconds + kExchangeSecondsForEachRank * ranks_;
}

}  // namespace overspill::detail
