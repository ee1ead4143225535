#include "src/probe/checks.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <fstream>
#include <set>

#include "nvme/io_queue.h"
#include "nvme/scratch_file.h"
#include "offload/host_pool.h"
#include "offload/machine.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::detail {
namespace {

Check check_io_uring() {
  try {
    nvme::make_uring_queue(1, {});
    return {"io_uring", true, "Available."};
  } catch (const IoError& error) {
    return {"io_uring", false,
            fmt::format("{} Threads stand in, at some cost in CPU time. Allow io_uring_setup, "
                        "io_uring_enter and io_uring_register.",
                        error.what())};
  }
}

Check check_direct_io(const std::filesystem::path& directory) {
  const bool direct = nvme::ScratchFile(directory, 0).direct();
  return {"direct I/O", direct,
          fmt::format(fmt::runtime(direct ? "Available in '{}'."
                                          : "There is none in '{}', so the state goes through the "
                                            "page cache. Use ext4 or XFS on a local drive."),
                      directory.string())};
}

Check check_lock_limit() {
  constexpr rlim_t kEnough = rlim_t{1} << 30;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur >= kEnough) return {"lock limit", true, "High enough to register buffers."};
  return {"lock limit", false,
          fmt::format("Only {} may be locked, so io_uring pins its buffers anew for each request. "
                      "Use ulimit -l unlimited, or docker run --ulimit memlock=-1.",
                      format_size(limit.rlim_cur))};
}

Check check_cgroups(const std::filesystem::path& root) {
  const std::uint64_t allowed = offload::available_memory(root);
  const std::uint64_t free = offload::unclaimed_memory(root);
  const std::size_t cores = offload::allowed_cores().size();
  const double quota = offload::cpu_quota(root).value_or(static_cast<double>(cores));
  std::string text;
  if (allowed < free / 10 * 9) {
    text +=
        fmt::format("A limit leaves {} of the {} that are free. Raise it (docker run --memory). ",
                    format_size(allowed), format_size(free));
  }
  if (quota < static_cast<double>(cores)) {
    text += fmt::format("A quota allows {:g} of {} cores. Raise it (docker run --cpus). ", quota,
                        cores);
  }
  if (text.empty()) return {"cgroups", true, "They hold back neither memory nor cores."};
  text.pop_back();
  return {"cgroups", false, text};
}

Check check_huge_pages(const std::filesystem::path& root) {
  std::string modes;
  std::getline(std::ifstream(root / "sys/kernel/mm/transparent_hugepage/enabled"), modes);
  if (!modes.empty() && modes.find("[never]") == std::string::npos) {
    return {"huge pages", true, "The pools get them."};
  }
  return {"huge pages", false,
          "They are off, which slows Adam and pinning. Write madvise to "
          "/sys/kernel/mm/transparent_hugepage/enabled."};
}

Check check_numa() {
  std::set<int> nodes;
  for (const offload::Core& core : offload::allowed_cores()) nodes.insert(core.numa_node);
  if (nodes.size() < 2) return {"NUMA", true, "The cores are all on one node."};
  Check check{"NUMA", true, fmt::format("Memory can be placed on each of {} nodes.", nodes.size())};
  const offload::HostPool trial(nvme::kAlignment, *nodes.rbegin(), [&](const std::string& text) {
    check = {"NUMA", false, text};
  });
  return check;
}

}  // namespace

std::vector<Check> check_system(const Config& config, const std::filesystem::path& root) {
  std::vector<Check> checks{check_io_uring()};
  for (const auto& directory : config.nvme_dirs) checks.push_back(check_direct_io(directory));
  checks.insert(checks.end(),
                {check_lock_limit(), check_cgroups(root), check_huge_pages(root), check_numa()});
  return checks;
}

}  // namespace overspill::detail
