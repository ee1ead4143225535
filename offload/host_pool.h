#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "overspill/config.h"

namespace overspill::offload {

/// Spreads the start of a pool over NUMA nodes, so that cores on all of them can work on it at the
/// speed of all. With fewer than two nodes it does nothing.
struct Interleaving {
  std::vector<int> nodes;
  std::size_t bytes = SIZE_MAX;
};

/// Zeroed, resident memory of exactly the pages asked for, in huge pages where the kernel has
/// them. A forked child does not inherit it: direct I/O into copy-on-write pages corrupts them.
class HostPool {
 public:
  /// What is not interleaved prefers `numa_node`. A negative node means any.
  explicit HostPool(std::size_t bytes, int numa_node = -1, const WarningHandler& warn = {},
                    const Progress& progress = {}, const Interleaving& interleaving = {});
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;

  std::span<std::byte> memory() const { return memory_; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const;
  };

  std::unique_ptr<std::byte, Unmap> mapping_{nullptr, Unmap{0}};
  std::span<std::byte> memory_;
};

}  // namespace overspill::offload
