#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "overspill/config.h"

namespace overspill::offload {

/// Zeroed, resident memory of exactly the pages asked for, in huge pages where the kernel has
/// them. A forked child does not inherit it: direct I/O into copy-on-write pages corrupts them.
class HostPool {
 public:
  /// A negative node means any.
  explicit HostPool(std::size_t bytes, int numa_node = -1, const WarningHandler& warn = {},
                    const Progress& progress = {});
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
