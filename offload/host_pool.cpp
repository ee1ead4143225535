#include "offload/host_pool.h"

#include <fmt/format.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <string>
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

/// A part of the pool, and the nodes that it should be on.
struct Stretch {
  std::span<std::byte> memory;
  std::vector<int> nodes;

  std::string place() const {
    return fmt::format("NUMA node{} {}", nodes.size() > 1 ? "s" : "", fmt::join(nodes, ", "));
  }
};

/// Returns an errno. Both policies spill over to other nodes when these are full. With a strict
/// binding, the kernel would kill the process instead.
int set_policy(const Stretch& stretch) {
  if (get_mempolicy(nullptr, nullptr, 0, nullptr, 0) != 0) return errno;
  const bool several = stretch.nodes.size() > 1;
  if (!several && numa_max_node() == 0) return 0;
  bitmask* nodes = numa_allocate_nodemask();
  for (const int node : stretch.nodes) numa_bitmask_setbit(nodes, static_cast<unsigned>(node));
  const bool bound =
      mbind(stretch.memory.data(), stretch.memory.size(),
            several ? MPOL_INTERLEAVE : MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0) == 0;
  const int error = bound ? 0 : errno;
  numa_bitmask_free(nodes);
  return error;
}

/// Sets the NUMA policies, and returns the stretches for which that succeeded.
std::vector<Stretch> place(std::span<std::byte> memory, int numa_node,
                           const Interleaving& interleaving, const WarningHandler& warn) {
  std::size_t spread = interleaving.nodes.size() > 1 ? interleaving.bytes : 0;
  spread = spread < memory.size() ? spread / kHugePage * kHugePage : memory.size();
  std::vector<Stretch> stretches;
  if (spread > 0) stretches.push_back({memory.first(spread), interleaving.nodes});
  if (spread < memory.size() && numa_node >= 0) {
    stretches.push_back({memory.subspan(spread), {numa_node}});
  }
  for (const Stretch& stretch : stretches) {
    const int refusal = set_policy(stretch);
    if (refusal == 0) continue;
    if (warn) {
      warn(fmt::format(
          "Cannot place host memory on {} ({}), so it goes where it is first touched. In a "
          "container, add the SYS_NICE capability.",
          stretch.place(), std::generic_category().message(refusal)));
    }
    return {};
  }
  return stretches;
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
double share_elsewhere(const Stretch& stretch) {
  const std::span<std::byte> memory = stretch.memory;
  constexpr std::size_t kSamples = 256;
  std::array<void*, kSamples> pages{};
  std::array<int, kSamples> nodes{};
  for (std::size_t i = 0; i < kSamples; ++i) pages.at(i) = &memory[memory.size() / kSamples * i];
  if (move_pages(0, kSamples, pages.data(), nullptr, nodes.data(), 0) != 0) return 0;
  const auto is_far = [&](int found) {
    return found >= 0 && std::ranges::count(stretch.nodes, found) == 0;
  };
  return static_cast<double>(std::count_if(nodes.begin(), nodes.end(), is_far)) / kSamples;
}

void report_if_far(const Stretch& stretch, const WarningHandler& warn) {
  const double far = share_elsewhere(stretch);
  if (far <= 0.1) return;
  std::uint64_t room = 0;
  for (const int node : stretch.nodes) room += std::max(numa_node_size64(node, nullptr), 0LL);
  const std::string cause =
      stretch.memory.size() > room / 10 * 9
          ? fmt::format("There is only {} of RAM there. Lower host_memory.", format_size(room))
          : "The RAM there is full, perhaps of cached files. Write 1 to /proc/sys/vm/drop_caches "
            "before the job, or lower host_memory.";
  warn(fmt::format(
      "About {:.0f}% of {} of host memory is not on {}, which slows copies and Adam. {}", 100 * far,
      format_size(stretch.memory.size()), stretch.place(), cause));
}

}  // namespace

HostPool::HostPool(std::size_t bytes, int numa_node, const WarningHandler& warn,
                   const Progress& progress, const Interleaving& interleaving) {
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

  const std::vector<Stretch> stretches = place(memory_, numa_node, interleaving, warn);
  madvise(memory_.data(), bytes, MADV_HUGEPAGE);
  if (madvise(memory_.data(), bytes, MADV_DONTFORK) != 0) refuse(bytes, errno);
  for (std::size_t at = 0; at < bytes; at += kBytesBetweenReports) {
    const std::span<std::byte> part =
        memory_.subspan(at, std::min(kBytesBetweenReports, bytes - at));
    if (const int error = make_resident(part, page); error != 0) refuse(bytes, error);
    if (progress) progress(at + part.size(), bytes);
  }
  if (!warn) return;
  for (const Stretch& stretch : stretches) report_if_far(stretch, warn);
}

void HostPool::Unmap::operator()(std::byte* start) const {
  munmap(start, bytes);
}

}  // namespace overspill::offload
