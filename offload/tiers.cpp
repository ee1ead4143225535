#include "offload/tiers.h"

#include <fmt/core.h>

#include "overspill/error.h"

namespace overspill::offload {
namespace {

/// The kernel first provides the pages, and then a GPU's driver locks them. Each of those passes
/// counts for an equal part of the bytes.
Progress in_pass(std::uint64_t pass, Device& device, const Progress& whole) {
  if (!whole) return {};
  const std::uint64_t passes = device.info().uses_host_memory ? 1 : 2;
  return [=, &whole](std::uint64_t done, std::uint64_t total) {
    whole((pass * total + done) / passes, total);
  };
}

}  // namespace

Tiers::Tiers(Device& device, const TierBytes& sizes, const Region& staging, const Config& config,
             const QueueWrapper& wrap_queue, const std::vector<int>& nodes)
    : device_(device),
      sizes_(sizes),
      device_memory_(device.allocate(sizes[Tier::Device]).data(),
                     {&device, &Device::deallocate, sizes[Tier::Device]}),
      host_pool_(sizes[Tier::Host], device.info().numa_node, config.on_warning,
                 in_pass(0, device, config.on_pinning), {nodes, staging.offset}),
      pinned_(nullptr, {&device, &Device::unpin, host_pool_.memory().size()}) {
  if (!host_pool_.memory().empty()) {
    device.pin(host_pool_.memory(), in_pass(1, device, config.on_pinning));
    pinned_.reset(host_pool_.memory().data());
  }
  if (sizes[Tier::Nvme] == 0) return;
  const auto depth =
      static_cast<unsigned>(nvme::StripedStore::kDepthPerDrive * config.nvme_dirs.size());
  auto queue = nvme::make_io_queue(config.io, depth, memory(staging), config.on_warning);
  if (wrap_queue) queue = wrap_queue(std::move(queue));
  const auto sums = host_pool_.memory().last(nvme::CheckedStore::table_bytes(sizes[Tier::Nvme]));
  store_.emplace(config.nvme_dirs, sizes[Tier::Nvme], sums, std::move(queue), config.on_warning);
}

std::span<std::byte> Tiers::memory(const Region& region) const {
  if (region.empty()) return {};
  if (region.tier == Tier::Nvme || region.offset + region.bytes > sizes_[region.tier]) {
    throw Error(fmt::format("Internal error: {} bytes at {} are not in {} memory.", region.bytes,
                            region.offset, name_of(region.tier)));
  }
  std::byte* base = region.tier == Tier::Device ? device_memory_.get() : host_pool_.memory().data();
  return {base + region.offset, region.bytes};
}

void Tiers::copy(const Region& from, const Region& to, Stream stream) {
  CopyKind kind = CopyKind::WithinDevice;
  if (from.tier == Tier::Host) kind = CopyKind::Up;
  if (to.tier == Tier::Host) kind = CopyKind::Down;
  device_.copy(stream, kind, memory(to).data(), memory(from).data(), from.bytes);
  moved_[from.tier][to.tier] += from.bytes;
}

void Tiers::transfer(const Region& from, const Region& to, nvme::StripedStore::Completion done) {
  moved_[from.tier][to.tier] += from.bytes;
  if (from.tier == Tier::Nvme) {
    store_.value().transfer(nvme::Direction::Read, from.offset, memory(to), std::move(done));
  } else {
    store_.value().transfer(nvme::Direction::Write, to.offset, memory(from), std::move(done));
  }
}

}  // namespace overspill::offload
