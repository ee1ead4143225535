#include "offload/host_pool.h"

#include <fmt/core.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::offload {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kBytesBetweenReports = 32 * kHugePage;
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

/// The share of a sample of pages that is on other nodes, or zero if the kernel will not say.
double share_elsewhere(std::span<std::byte> memory, int node) {
  constexpr std::size_t kSamples = 256;
  std::array<void*, kSamples> pages{};
  std::array<int, kSamples> nodes{};
  for (std::size_t i = 0; i < kSamples; ++i) pages.at(i) = &memory[memory.size() / kSamples * i];
  if (move_pages(0, kSamples, pages.data(), nullptr, nodes.data(), 0) != 0) return 0;
  const auto is_far = [&](int found) { return found >= 0 && found != node; };
  return static_cast<double>(std::count_if(nodes.begin(), nodes.end(), is_far)) / kSamples;
}

}  // namespace

HostPool::HostPool(std::size_t bytes, int numa_node, const WarningHandler& warn,
                   const Progress& progress) {
  if (bytes == 0) return;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  bytes = (bytes + page - 1) / page * page;
  // The slack only aligns the start to a huge page. It is never touched.
  void* start =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) refuse(bytes, errno);
  mapping_ = {static_cast<std::byte*>(start), Unmap{bytes + kHugePage}};
  memory_ = {mapping_.get() + kHugePage - reinterpret_cast<std::uintptr_t>(start) % kHugePage,
             bytes};

  const int refusal = numa_node < 0 ? 0 : prefer_node(memory_, numa_node);
  if (refusal != 0 && warn) {
    warn(fmt::format(
        "Cannot place host memory on the GPU's NUMA node {} ({}), so it goes where it is first "
        "touched. In a container, add the SYS_NICE capability.",
        numa_node, std::generic_category().message(refusal)));
  }
  madvise(memory_.data(), bytes, MADV_HUGEPAGE);
  if (madvise(memory_.data(), bytes, MADV_DONTFORK) != 0) refuse(bytes, errno);
  for (std::size_t at = 0; at < bytes; at += kBytesBetweenReports) {
    const std::span<std::byte> part =
        memory_.subspan(at, std::min(kBytesBetweenReports, bytes - at));
    if (const int error = make_resident(part, page); error != 0) refuse(bytes, error);
    if (progress) progress(at + part.size(), bytes);
  }
  if (numa_node < 0 || refusal != 0 || !warn) return;
  if (const double far = share_elsewhere(memory_, numa_node); far > 0.1) {
    warn(fmt::format(
        "About {:.0f}% of {} of host memory is not on the GPU's NUMA node {}, which slows copies "
        "and Adam. That node is full, perhaps of cached files. Write 1 to /proc/sys/vm/drop_caches "
        "before the job, or lower host_memory.",
        100 * far, format_size(bytes), numa_node));
  }
}

void HostPool::Unmap::operator()(std::byte* start) const {
  munmap(start, bytes);
}

}  // namespace overspill::offload
