#include "offload/host_pool.h"

#include <fmt/core.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::offload {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.

[[noreturn]] void refuse(std::size_t bytes, int error) {
  throw CapacityError(
      fmt::format("Cannot reserve {} of host memory: {}. Lower host_memory, or free some memory.",
                  format_size(bytes), std::generic_category().message(error)));
}

/// Returns an errno. A preference, since a binding would be killed rather than spill over.
int prefer_node(std::span<std::byte> memory, int node) {
  if (get_mempolicy(nullptr, nullptr, 0, nullptr, 0) != 0) return errno;
  if (numa_max_node() == 0) return 0;
  bitmask* nodes = numa_bitmask_setbit(numa_allocate_nodemask(), static_cast<unsigned>(node));
  const bool bound =
      mbind(memory.data(), memory.size(), MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0) == 0;
  const int error = bound ? 0 : errno;
  numa_bitmask_free(nodes);
  return error;
}

/// Returns an errno.
int make_resident(std::span<std::byte> memory, std::size_t page) {
  if (madvise(memory.data(), memory.size(), kPopulateWrite) == 0) return 0;
  if (errno != EINVAL) return errno;
  for (std::size_t at = 0; at < memory.size(); at += page) {
    *static_cast<volatile std::byte*>(&memory[at]) = std::byte{0};
  }
  return 0;
}

}  // namespace

HostPool::HostPool(std::size_t bytes, int numa_node, const WarningHandler& warn) {
  if (bytes == 0) return;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  bytes = (bytes + page - 1) / page * page;
  // The slack only aligns the start to a huge page. It is never touched.
  void* start =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) refuse(bytes, errno);
  mapping_ = {static_cast<std::byte*>(start), bytes + kHugePage};
  memory_ =
      mapping_.subspan(kHugePage - reinterpret_cast<std::uintptr_t>(start) % kHugePage, bytes);

  if (const int error = numa_node < 0 ? 0 : prefer_node(memory_, numa_node); error != 0 && warn) {
    warn(fmt::format(
        "Cannot place host memory on the GPU's NUMA node {} ({}), so it goes where it is first "
        "touched. In a container, add the SYS_NICE capability.",
        numa_node, std::generic_category().message(error)));
  }
  madvise(memory_.data(), bytes, MADV_HUGEPAGE);
  const bool private_to_us = madvise(memory_.data(), bytes, MADV_DONTFORK) == 0;
  if (const int error = private_to_us ? make_resident(memory_, page) : errno; error != 0) {
    munmap(mapping_.data(), mapping_.size());
    refuse(bytes, error);
  }
}

HostPool::~HostPool() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

}  // namespace overspill::offload
