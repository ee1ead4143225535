#pragma once

// Work of the engine's lanes in isolation, for measuring what a machine can do.

#include <chrono>
#include <memory>

#include "kernels/kernels.h"
#include "nvme/striped_store.h"
#include "offload/host_pool.h"
#include "src/state/planes.h"

namespace overspill::detail {

template <typename Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The state of some parameters, whose gradients are all the same.
class AdamLoad {
 public:
  /// Without `cores` and `numa_node`, it runs and lives anywhere. With them, it is placed as a
  /// rank's state is.
  AdamLoad(std::size_t parameters, DType dtype, int threads, const std::vector<int>& cores = {},
           int numa_node = -1, MomentType moments = MomentType::Float32);

  /// Takes a step, and returns parameters per second.
  double adam();

  /// Scales the fp32 moments in place, and returns bytes read and written per second.
  double stream();

  /// What a step reads and writes for one parameter.
  double bytes_per_parameter() const { return static_cast<double>(update_traffic(dtype_)); }

  /// Throws unless every weight is where the steps so far should have taken it.
  void verify() const;

 private:
  std::size_t parameters_;
  DType dtype_;
  offload::HostPool pool_;
  kernels::AdamArrays arrays_{};
  std::unique_ptr<kernels::Kernels> table_;
  std::uint64_t steps_ = 0;
};

enum class Mix : std::uint8_t { Read, Write, Both };

/// A scratch store, written once already.
class DiskLoad {
 public:
  DiskLoad(const Config& config, std::uint64_t bytes);

  /// Goes through the store once with a full queue, and returns bytes per second. Throws if a
  /// read brings anything but what was written there.
  double run(Mix mix);

  /// The mean seconds of a small read, with nothing else in the queue.
  double latency();

  const nvme::StripedStore& store() const { return store_; }

 private:
  std::uint64_t bytes_;
  offload::HostPool pool_;
  nvme::StripedStore store_;
};

}  // namespace overspill::detail
