#pragma once

#include <array>

#include "overspill/machine.h"
#include "src/graph/task_graph.h"

namespace overspill::detail {

/// What work on different lanes competes for. `kDuplex` is both directions of PCIe together.
enum Resource : std::uint8_t { kDevice, kUp, kDown, kDuplex, kRam, kCores, kResources };

using Shares = std::array<double, kResources>;

/// How long something takes alone, and which part of each resource it takes meanwhile.
struct Cost {
  double seconds = 0;
  Shares shares{};    ///< Work that overdraws a resource slows down in proportion.
  Shares preempts{};  ///< These parts come first, so they slow down only other work.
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
  CostModel(Machine machine, int ranks, Resolution resolution);

  bool on_gpu() const { return machine_.gpus > 0; }

  /// For any lane but the drives'.
  Cost of(const TaskGraph::Task& task) const;

  /// For the `bytes` of a transfer that fall on one of `drives`. It is `mixed` if others go the
  /// opposite way meanwhile.
  Cost on_drive(const TaskGraph::Task& task, std::uint64_t bytes, std::size_t drives,
                bool mixed) const;
  double drive_latency() const { return machine_.nvme_latency; }

  // The kinds of work, by their bytes. `start` is the seconds that pass before any byte moves.
  Cost copy(double bytes, Tier to, double start = 0) const;
  Cost transfer(double bytes, Tier to, double start = 0) const;  ///< With all of the drives.
  Cost checksums(double bytes) const;
  Cost collective(double bytes, double start = 0) const;
  Cost arithmetic(Tier where, double bytes, double start = 0) const;
  Cost update(Tier where, double bytes, const PlaneArrays& planes, kernels::AdamPass pass,
              double start = 0) const;

  /// The trainer's kernels, on its stream.
  Cost compute(double flops, double bytes) const;

  // On the trainer's thread.
  Cost on_thread(double seconds) const;
  double scheduling_seconds(const TaskGraph::Task& task) const;
  double exchange_seconds() const;

 private:
  double ram_seconds(double bytes) const { return bytes * ranks_ / machine_.host_bandwidth; }
  double on_all_cores(double core_seconds) const;
  Cost of_work(const TaskGraph::Task& task) const;
  Cost on_host(double bytes, double seconds) const;
  Cost on_device(double seconds) const;
  double real_operations(const TaskGraph::Task& task) const;

  Machine machine_;
  double ranks_;
  Resolution resolution_;
};

}  // namespace overspill::detail
