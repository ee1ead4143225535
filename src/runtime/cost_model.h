#pragma once

#include "overspill/machine.h"
#include "src/graph/task_graph.h"

namespace overspill::detail {

/// How long something takes alone, and which part of each shared resource it takes meanwhile.
struct Cost {
  double seconds = 0;
  double host_bandwidth = 0;
  double cores = 0;
  double link = 0;  ///< Of what PCIe carries in both directions together.
};

/// A replay may use fewer and larger tiles than the plan. Each still pays for all that it replaces.
struct Resolution {
  std::uint64_t real_tile_elements = 1;
  std::size_t coarseness = 1;
};

/// The time that work takes on one rank. All ranks of a machine are assumed to do the same work, so
/// each gets an equal part of what they share.
class CostModel {
 public:
  CostModel(const Machine& machine, int ranks, Resolution resolution);

  bool on_gpu() const { return machine_.gpus > 0; }
  double duplex_bandwidth() const { return machine_.pcie_duplex_bandwidth; }

  /// What the host's Adam reads and writes in a second, with fp32 moments. Compact ones take more
  /// arithmetic, so they are charged the same time on the cores, and only their own traffic.
  double adam_bandwidth() const;

  /// For any lane but the drives'.
  Cost of(const TaskGraph::Task& task) const;

  /// For the `bytes` of a transfer that fall on one of `drives`.
  Cost on_drive(const TaskGraph::Task& task, std::uint64_t bytes, std::size_t drives) const;

  /// The checksums of a transfer, for which the cores read its bytes once, as fast as RAM allows.
  Cost checksums(const TaskGraph::Task& task) const;
  double drive_latency() const { return machine_.nvme_latency; }

  // On the trainer's stream.
  Cost compute(double flops) const;
  Cost pack(double bytes) const;

  // On the trainer's thread.
  Cost on_thread(double seconds) const { return on_device(seconds); }
  double scheduling_seconds(const TaskGraph::Task& task) const;
  double exchange_seconds() const;

 private:
  /// Without a GPU, the device's work takes the host's cores.
  Cost on_device(double seconds) const { return {seconds, 0, on_gpu() ? 0.0 : 1.0}; }
  Cost through_host(double bytes, double seconds, double cores) const;
  double real_operations(const TaskGraph::Task& task) const;

  Machine machine_;
  double ranks_;
  Resolution resolution_;
};

}  // namespace overspill::detail
