#include "offload/machine.h"

#include <fmt/core.h>
#include <numa.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>
#include <tuple>

namespace overspill::offload {
namespace {

namespace fs = std::filesystem;

/// The number at the start of a file, or after the word `key`.
std::optional<std::int64_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// This process's cgroup and its ancestors, in both versions of the hierarchy. A container sees
/// only some of these paths.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> found;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, names, path;
       std::getline(file, id, ':') && std::getline(file, names, ':') && std::getline(file, path);) {
    const bool named = fmt::format(",{},", names).find("," + controller + ",") != std::string::npos;
    if (!names.empty() && !named) continue;
    found.push_back(root / "sys/fs/cgroup" / (named ? controller : ""));
    for (const fs::path& part : fs::path(path).relative_path())
      found.push_back(found.back() / part);
  }
  return found;
}

/// Gives out the cores of nodes that have no rank's GPU. Each goes to the nearest rank that has
/// less than an equal part. A socket's nodes have consecutive numbers, so those tell the distance.
void share_the_rest(std::span<const CoreClaim> ranks, const std::set<int>& taken,
                    std::vector<std::vector<int>>& shares) {
  std::map<std::tuple<int, int, int>, std::vector<std::size_t>> allowed_to;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Core& core : ranks[rank].allowed) {
      if (taken.contains(core.id)) continue;
      allowed_to[{core.numa_node, core.physical, core.id}].push_back(rank);
    }
  }
  const std::size_t all = taken.size() + allowed_to.size();
  for (const auto& [core, candidates] : allowed_to) {
    const auto cost = [&, node = std::get<0>(core)](std::size_t rank) {
      const bool has_enough = shares[rank].size() * ranks.size() >= all;
      return std::pair(has_enough, std::abs(node - ranks[rank].numa_node));
    };
    const std::size_t rank = *std::min_element(candidates.begin(), candidates.end(),
                                               [&](auto a, auto b) { return cost(a) < cost(b); });
    shares[rank].push_back(std::get<2>(core));
  }
  for (std::vector<int>& share : shares) std::sort(share.begin(), share.end());
}

}  // namespace

std::uint64_t unclaimed_memory(const fs::path& root) {
  return read_number(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
}

std::uint64_t available_memory(const fs::path& root) {
  auto available = static_cast<std::int64_t>(unclaimed_memory(root));
  struct Names {
    const char *limit, *usage, *inactive_cache, *active_cache;
  };
  for (const fs::path& group : cgroups(root, "memory")) {
    for (const Names& names :
         {Names{"memory.max", "memory.current", "inactive_file", "active_file"},
          Names{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file",
                "total_active_file"}}) {
      const auto limit = read_number(group / names.limit);
      if (!limit) continue;
      const std::int64_t held =
          read_number(group / names.usage).value_or(0) -
          read_number(group / "memory.stat", names.inactive_cache).value_or(0) -
          read_number(group / "memory.stat", names.active_cache).value_or(0);
      available = std::min(available, *limit - std::max<std::int64_t>(held, 0));
    }
  }
  return static_cast<std::uint64_t>(std::max<std::int64_t>(available, 0));
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& group : cgroups(root, "cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
      period = read_number(group / "cpu.cfs_period_us").value_or(0);
    }
    if (quota <= 0 || period <= 0) continue;
    const double cores = static_cast<double>(quota) / static_cast<double>(period);
    tightest = std::min(tightest.value_or(cores), cores);
  }
  return tightest;
}

int worker_count(std::size_t cores, std::size_t neighbours) {
  const double quota = cpu_quota().value_or(1e6) / static_cast<double>(neighbours);
  const int usable = static_cast<int>(std::min(static_cast<double>(cores), std::ceil(quota)));
  // With cores to spare, leave room for the trainer's thread and those of I/O and NCCL.
  return std::max(1, usable - std::min(usable / 4, 3));
}

bool gpu_is_present(const fs::path& root) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == 0 || *visible == '-')) return false;
  std::error_code ignored;
  for (const fs::path& node : fs::directory_iterator(root / "dev", ignored)) {
    const std::string name = node.filename();
    const bool is_gpu = name.starts_with("nvidia") && std::isdigit(name[6]) != 0;
    if (is_gpu && access(node.c_str(), R_OK | W_OK) == 0) return true;
  }
  for (const fs::path& card : fs::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
    std::string vendor;
    std::string kind;
    std::ifstream(card / "vendor") >> vendor;
    std::ifstream(card / "class") >> kind;
    const bool is_gpu = vendor == "0x10de" && kind.starts_with("0x03");
    if (is_gpu && !fs::exists(card / "driver", ignored)) return true;
  }
  return false;
}

std::string machine_identity() {
  std::string boot;
  std::string host;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::ifstream("/proc/sys/kernel/hostname") >> host;
  return boot.empty() ? host : boot;
}

std::vector<Core> allowed_cores() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  sched_getaffinity(0, sizeof mask, &mask);
  static const std::vector<int> kNodes = [] {  // libnuma's own cache is not safe for threads.
    std::vector<int> nodes(CPU_SETSIZE, 0);
    const int count = numa_available() < 0 ? 0 : std::min(numa_num_configured_cpus(), CPU_SETSIZE);
    for (int id = 0; id < count; ++id) nodes[id] = std::max(numa_node_of_cpu(id), 0);
    return nodes;
  }();
  std::vector<Core> cores;
  for (int id = 0; id < CPU_SETSIZE; ++id) {
    if (!CPU_ISSET(id, &mask)) continue;
    const auto first_sibling =
        read_number(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", id));
    cores.push_back({id, kNodes[id], static_cast<int>(first_sibling.value_or(id))});
  }
  return cores;
}

std::vector<std::vector<int>> share_cores(std::span<const CoreClaim> ranks) {
  std::vector<std::vector<int>> wanted;
  for (const CoreClaim& rank : ranks) {
    std::vector<Core> cores = rank.allowed;
    const auto far = [&](const Core& core) { return core.numa_node != rank.numa_node; };
    if (!std::all_of(cores.begin(), cores.end(), far)) std::erase_if(cores, far);
    // Neighbours in this order share a node and a physical core.
    std::sort(cores.begin(), cores.end(), [](const Core& a, const Core& b) {
      return std::tie(a.numa_node, a.physical, a.id) < std::tie(b.numa_node, b.physical, b.id);
    });
    wanted.emplace_back();
    for (const Core& core : cores) wanted.back().push_back(core.id);
  }

  // Ranks with the fewest choices go first. Each takes an equal part of what is still free among
  // those that come after it and want any of the same cores.
  std::vector<std::size_t> order(ranks.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = i;
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return wanted[a].size() < wanted[b].size(); });
  std::vector<std::vector<int>> shares(ranks.size());
  std::set<int> taken;
  for (auto turn = order.begin(); turn != order.end(); ++turn) {
    const std::vector<int>& mine = wanted[*turn];
    std::vector<int> free = mine;
    std::erase_if(free, [&](int core) { return taken.contains(core); });
    const auto rivals = std::count_if(turn + 1, order.end(), [&](std::size_t other) {
      return std::find_first_of(free.begin(), free.end(), wanted[other].begin(),
                                wanted[other].end()) != free.end();
    });
    if (!free.empty()) {
      free.resize(std::max<std::size_t>(1, free.size() / (static_cast<std::size_t>(rivals) + 1)));
    } else if (!mine.empty()) {
      free = {mine[*turn % mine.size()]};
    }
    taken.insert(free.begin(), free.end());
    shares[*turn] = free;
  }
  share_the_rest(ranks, taken, shares);
  return shares;
}

std::vector<int> memory_nodes(const std::vector<int>& share, const std::vector<Core>& cores) {
  std::map<int, int> counts;
  int most = 0;
  for (const Core& core : cores) {
    if (std::ranges::count(share, core.id) > 0) most = std::max(most, ++counts[core.numa_node]);
  }
  std::vector<int> nodes;
  for (const auto& [node, count] : counts) {
    if (2 * count >= most) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace overspill::offload
