#pragma once

#include "kernels/kernels.h"
#include "offload/tiers.h"
#include "src/comm/communicator.h"
#include "src/graph/operation.h"

namespace overspill::detail {

/// The hardware that one rank works with.
struct Hardware {
  offload::Device& device;
  offload::Tiers& tiers;
  kernels::Kernels& host_kernels;
  kernels::Kernels& device_kernels;
  Communicator* communicator;  ///< Null for a job of one rank.
  int ranks;
};

/// Carries out single operations. When each may run is the executor's business.
class OperationRunner {
 public:
  explicit OperationRunner(const Hardware& hardware) : hardware_(hardware) {}

  /// Does an operation of the host lane, or queues one of a device lane on `stream`.
  void perform(const Operation& operation, Stream stream = {});

  /// Queues the packing of gradients on the trainer's stream.
  void pack(std::vector<kernels::Accumulation> pieces, Stream stream);

  /// Queues a copy within the device on the trainer's stream.
  void copy(void* to, const void* from, std::size_t bytes, Stream stream);

  std::uint64_t collective_bytes() const { return collective_bytes_; }

 private:
  void run(const Move& op, Stream stream);
  void run(const Discard& op, Stream stream);
  void run(const Accumulate& op, Stream stream);
  void run(const SumSquares& op, Stream stream);
  void run(const Total& op, Stream stream);
  void run(const Update& op, Stream stream);
  void run(const Collective& op, Stream stream);
  void run(const Visit& op, Stream stream);

  template <typename T = void>
  T* address(const Region& region) const {
    return reinterpret_cast<T*>(hardware_.tiers.memory(region).data());
  }

  void compute(Tier tier, Stream stream, const char* label,
               std::function<void(kernels::Kernels&, void*)> work);

  Hardware hardware_;
  std::uint64_t collective_bytes_ = 0;  // Collectives come from the trainer's thread alone.
};

}  // namespace overspill::detail
