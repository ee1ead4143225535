#pragma once

// What this machine, and the container around the process, allow.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace overspill::offload {

/// RAM that can be taken without swapping or passing a cgroup's limit. Other engines' pools are
/// resident from their start, so they are accounted for. Tests pass another root.
std::uint64_t available_memory(const std::filesystem::path& root = "/");

/// The same without regard to cgroups.
std::uint64_t unclaimed_memory(const std::filesystem::path& root = "/");

/// How many cores' worth of time the cgroups allow, if they set a quota.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// How many threads run Adam on a rank's cores, where `neighbours` ranks share the CPU quota.
int worker_count(std::size_t cores, std::size_t neighbours);

/// Whether there is an NVIDIA GPU that this process may open, or one that lacks its driver. A GPU
/// that a container, a scheduler or CUDA_VISIBLE_DEVICES withholds does not count.
bool gpu_is_present(const std::filesystem::path& root = "/");

/// A string that is equal in all processes that share RAM and cores.
std::string machine_identity();

struct Core {
  int id = 0;
  int numa_node = 0;
  int physical = 0;  ///< Shared by hyperthreads.
};

/// The cores in this thread's affinity mask.
std::vector<Core> allowed_cores();

/// What one rank may use, and where its GPU is.
struct CoreClaim {
  std::vector<Core> allowed;
  int numa_node = -1;
};

/// Divides a machine's cores among its ranks: inside each one's mask, on its GPU's node if the
/// mask reaches it, and shared only when there are too few. No core is left out.
std::vector<std::vector<int>> share_cores(std::span<const CoreClaim> ranks);

/// The NUMA nodes whose memory a rank's cores should work on. A node on which it has less than half
/// as many cores as on another is left out, since other ranks use most of that one's bandwidth.
std::vector<int> memory_nodes(const std::vector<int>& share,
                              const std::vector<Core>& cores = allowed_cores());

}  // namespace overspill::offload
