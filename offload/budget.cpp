#include "offload/budget.h"

#include <algorithm>

namespace overspill::offload {
namespace {

std::uint64_t less(std::uint64_t a, std::uint64_t b) {
  return a - std::min(a, b);
}

/// A fifth is left to the interpreter, data loaders and the page cache.
std::uint64_t usual_part_of(std::uint64_t ram) {
  return ram / 5 * 4;
}

}  // namespace

Budget make_budget(const Config& config, const Supply& supply, std::uint64_t most_to_pin) {
  Budget budget;
  budget.ranks_on_machine = supply.ranks;
  const auto settle = [&](Tier tier, std::optional<std::uint64_t> asked, std::uint64_t automatic,
                          std::uint64_t there) {
    budget.bytes[tier] = std::min(asked.value_or(automatic), there);
    budget.most[tier] = there;
    budget.machine_bound[tier] = !asked || *asked > there;
  };

  // The CPU device counts half of the rank's RAM as its own, unless it is told to take more.
  const std::uint64_t ram = supply.host_bytes / supply.ranks;
  const bool shared = supply.device.uses_host_memory;
  const std::uint64_t device_total = shared ? ram / 2 : supply.device.total_bytes;
  std::optional<std::uint64_t> host_asked;
  if (config.host_memory) host_asked = *config.host_memory / supply.ranks;
  const std::uint64_t most_pinned =
      std::min({host_asked.value_or(usual_part_of(ram)), ram, most_to_pin});
  const std::uint64_t device_free =
      shared ? ram / 2 : less(supply.device.free_bytes, most_pinned / kPinnedBytesPerTableByte);
  const std::uint64_t working = config.workload ? config.workload->working_bytes : 0;
  budget.activation_bytes =
      config.activation_memory.value_or(working > 0 ? working : device_total / 5 * 2);
  if (!config.device_memory) budget.activation_overrun = less(budget.activation_bytes, device_free);
  const std::uint64_t kept_for_host = std::min(host_asked.value_or(ram), ram / 8);
  settle(Tier::Device, config.device_memory, less(device_free, budget.activation_bytes),
         shared ? ram - kept_for_host : device_free);

  if (!shared && !config.device_memory) {
    budget.page_table_bytes = most_pinned / kPinnedBytesPerTableByte;
  }

  budget.trainer_may_grow = !config.activation_memory && !config.device_memory;
  const std::uint64_t left = config.device_memory && !config.activation_memory
                                 ? less(device_free, budget.bytes[Tier::Device])
                                 : budget.activation_bytes;
  budget.room_for_kept = less(left, working > 0 ? working : left / 2);

  const std::uint64_t host_free = shared ? ram - budget.bytes[Tier::Device] : ram;
  const std::uint64_t activations = shared ? std::min(budget.activation_bytes, host_free / 2) : 0;
  settle(Tier::Host, host_asked, usual_part_of(host_free - activations), host_free);

  const std::uint64_t disk = supply.nvme_bytes / supply.ranks;
  settle(Tier::Nvme, std::nullopt, disk, disk);
  return budget;
}

}  // namespace overspill::offload
