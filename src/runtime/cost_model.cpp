#include "src/runtime/cost_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace overspill::detail {
namespace {

constexpr double kLaunchSeconds = 10e-6;
constexpr double kSchedulingSeconds = 3e-6;
constexpr double kExchangeSeconds = 50e-6;
constexpr double kExchangeSecondsForEachRank = 15e-6;
constexpr double kCoresOfACopy = 0.25;

/// What one core does in a second. `bench/run step:checksums` gives the first, and the CPU time of
/// `overspill_bench nvme` the second.
constexpr double kChecksumBytesPerCoreSecond = 13e9;
constexpr double kIoBytesPerCoreSecond = 23e9;

/// Reads and writes together, over each alone. `bench/run nvme` gave 0.89 on one host and 1.0 on
/// another.
constexpr double kRateOfMixedTransfers = 0.95;

/// The cores' time for a parameter, over that with fp32 moments. From `bench/run moments`, with
/// all cores at work.
double relative_core_time(MomentType moments) {
  switch (moments) {
    case MomentType::Float32:
    case MomentType::BFloat16:
      break;
    case MomentType::Int8:
      return 1 / 0.9;
  }
  return 1;
}

/// A step that waits for Adam takes 1.05 to 1.14 times as long as Adam alone, since it works a tile
/// at a time. From `bench/run overlap`.
constexpr double kAdamInAStep = 1.08;

/// The pass that writes only the weights does all of Adam's arithmetic, for 18 of its 26 bytes.
/// This is its time for a byte over a whole pass's, on the paced device.
constexpr double kCoreTimeOfWeightsFirst = 1.15;

/// The threads that dispatch an operation and wait for its end, from their CPU time.
constexpr double kCoreSecondsOfAnOperation = 40e-6;

/// For a machine file without `host_cores`. It gives 36 cores to a server that has about 100, and
/// 16 to a workstation.
constexpr double kAdamParametersPerCoreSecond = 0.25e9;

/// NCCL's kernels take multiprocessors and memory bandwidth. On an H100's NVLink they slow the
/// products beside them by 30 to 40% (pytorch/pytorch pull 179937). A slower fabric is filled by
/// fewer multiprocessors, down to 4 of about 128.
constexpr double kDeviceShareOfACollective = 0.35;
constexpr double kFabricOfThatShare = 350e9;
constexpr double kLeastDeviceShareOfACollective = 4.0 / 128;

/// Takes the seconds for which each resource is busy.
Cost lasting(double seconds, Shares busy, Shares preempted = {}) {
  if (seconds == 0) return {};
  for (double& part : busy) part /= seconds;
  for (double& part : preempted) part /= seconds;
  return {seconds, busy, preempted};
}

}  // namespace

CostModel::CostModel(Machine machine, int ranks, Resolution resolution)
    : machine_(std::move(machine)), ranks_(ranks), resolution_(resolution) {
  if (machine_.pcie_duplex_bandwidth == 0) {
    machine_.pcie_duplex_bandwidth = 2 * machine_.pcie_bandwidth;
  }
  machine_.adam_parameters_per_second /= kAdamInAStep;
  if (machine_.host_cores == 0) {
    machine_.host_cores =
        std::max(2.0, machine_.adam_parameters_per_second / kAdamParametersPerCoreSecond);
  }
}

double CostModel::real_operations(const TaskGraph::Task& task) const {
  // Work that stays on the device is not cut into tiles.
  if (task.lane >= Lane::Compute && !in_background(task.urgency)) return 1;
  const double tiles = static_cast<double>(task.bytes) / sizeof(BFloat16) /
                       static_cast<double>(resolution_.real_tile_elements);
  return std::clamp(std::ceil(tiles), 1.0, static_cast<double>(resolution_.coarseness));
}

double CostModel::on_all_cores(double core_seconds) const {
  return core_seconds * ranks_ / machine_.host_cores;
}

Cost CostModel::on_host(double bytes, double seconds) const {
  Shares busy{};
  busy[kRam] = ram_seconds(bytes);
  busy[kCores] = seconds;
  return lasting(seconds, busy);
}

/// Without a GPU, the device's work takes the host's cores.
Cost CostModel::on_device(double seconds) const {
  Cost cost{seconds};
  cost.shares[on_gpu() ? kDevice : kCores] = 1;
  return cost;
}

Cost CostModel::copy(double bytes, Tier to, double start) const {
  const double on_link = bytes / machine_.pcie_bandwidth;
  Shares busy{};
  busy[to == Tier::Device ? kUp : kDown] = on_link;
  busy[kDuplex] = bytes / machine_.pcie_duplex_bandwidth;
  busy[kRam] = ram_seconds(bytes);
  busy[kCores] = on_gpu() ? 0 : kCoresOfACopy * (start + on_link);
  return lasting(start + on_link, busy);
}

Cost CostModel::transfer(double bytes, Tier to, double start) const {
  const double rate = to == Tier::Nvme ? machine_.nvme_write : machine_.nvme_read;
  Shares busy{};
  busy[kRam] = ram_seconds(bytes);
  Shares preempted{};
  preempted[kCores] = on_all_cores(bytes / kIoBytesPerCoreSecond);
  return lasting(std::max(start + bytes * ranks_ / rate, preempted[kCores]), busy, preempted);
}

Cost CostModel::checksums(double bytes) const {
  Shares busy{};
  busy[kRam] = ram_seconds(bytes);
  busy[kCores] = on_all_cores(bytes / kChecksumBytesPerCoreSecond);
  return lasting(std::max(busy[kRam], busy[kCores]), busy);
}

Cost CostModel::collective(double bytes, double start) const {
  const double sent = bytes * (ranks_ - 1) / ranks_;
  const double seconds = start + sent / machine_.fabric_bandwidth;
  if (!on_gpu()) return on_device(seconds);
  Shares busy{};
  // A fabric that is no faster than PCIe is PCIe. What a rank sends is then written to RAM, and
  // read from there by the next rank.
  if (machine_.fabric_bandwidth <= machine_.pcie_bandwidth) {
    busy[kUp] = busy[kDown] = sent / machine_.pcie_bandwidth;
    busy[kDuplex] = 2 * sent / machine_.pcie_duplex_bandwidth;
    busy[kRam] = ram_seconds(2 * sent);
  }
  Shares preempted{};
  preempted[kDevice] =
      std::clamp(kDeviceShareOfACollective * machine_.fabric_bandwidth / kFabricOfThatShare,
                 kLeastDeviceShareOfACollective, kDeviceShareOfACollective) *
      (seconds - start);
  return lasting(seconds, busy, preempted);
}

Cost CostModel::arithmetic(Tier where, double bytes, double start) const {
  if (where == Tier::Host) return on_host(bytes, start + ram_seconds(bytes));
  return on_device(start + (on_gpu() ? bytes / machine_.device_bandwidth : ram_seconds(bytes)));
}

Cost CostModel::update(Tier where, double bytes, const PlaneArrays& planes, kernels::AdamPass pass,
                       double start) const {
  if (where == Tier::Device && on_gpu()) return arithmetic(where, bytes, start);
  static const auto kBytesOfAParameter = static_cast<double>(update_traffic(DType::BFloat16));
  const double parameters =
      (bytes + static_cast<double>(traffic_saved(planes, pass))) / kBytesOfAParameter;
  const double effort = relative_core_time(planes.moment_type()) *
                        (pass == kernels::AdamPass::Weights ? kCoreTimeOfWeightsFirst : 1);
  const double seconds = start + effort * parameters * ranks_ / machine_.adam_parameters_per_second;
  if (where == Tier::Device) return on_device(seconds);
  // Adam's rate is what RAM gives it (`bench/run adam`), so it leaves no bandwidth to the copies.
  const double adam_bandwidth = kBytesOfAParameter * machine_.adam_parameters_per_second;
  return on_host(bytes * std::max(1.0, machine_.host_bandwidth / adam_bandwidth), seconds);
}

Cost CostModel::of(const TaskGraph::Task& task) const {
  Cost cost = of_work(task);
  cost.preempts[kCores] +=
      on_all_cores(kCoreSecondsOfAnOperation * real_operations(task)) / cost.seconds;
  return cost;
}

Cost CostModel::of_work(const TaskGraph::Task& task) const {
  const auto bytes = static_cast<double>(task.bytes);
  const double launch = kLaunchSeconds * real_operations(task);
  if (task.lane == Lane::Collectives) return collective(bytes, launch);
  if (task.lane == Lane::Up || task.lane == Lane::Down) {
    return copy(bytes, task.lane == Lane::Up ? Tier::Device : Tier::Host, launch);
  }
  const Tier where = task.lane == Lane::Host ? Tier::Host : Tier::Device;
  const auto* adam = std::get_if<Update>(&task.operation);
  return adam != nullptr ? update(where, bytes, adam->planes, adam->pass, launch)
                         : arithmetic(where, bytes, launch);
}

Cost CostModel::on_drive(const TaskGraph::Task& task, std::uint64_t bytes, std::size_t drives,
                         bool mixed) const {
  const auto all = static_cast<double>(task.bytes);
  Cost cost =
      transfer(all, std::get<Move>(task.operation).to.tier, kLaunchSeconds * real_operations(task));
  const double slower = mixed ? 1 / kRateOfMixedTransfers : 1;
  cost.seconds *= slower * static_cast<double>(bytes * drives) / all;
  for (Shares* parts : {&cost.shares, &cost.preempts}) {
    for (double& part : *parts) part /= slower * static_cast<double>(drives);
  }
  return cost;
}

Cost CostModel::compute(double flops, double bytes) const {
  return on_device((flops / (machine_.device_tflops * 1e12) + bytes / machine_.device_bandwidth) *
                   (on_gpu() ? 1 : ranks_));
}

Cost CostModel::on_thread(double seconds) const {
  return on_gpu() ? Cost{seconds} : on_device(seconds);
}

double CostModel::scheduling_seconds(const TaskGraph::Task& task) const {
  return kSchedulingSeconds * real_operations(task);
}

double CostModel::exchange_seconds() const {
  return kExchangeSeconds + kExchangeSecondsForEachRank * ranks_;
}

}  // namespace overspill::detail
