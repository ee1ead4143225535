#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "nvme/checked_store.h"
#include "offload/device.h"
#include "offload/host_pool.h"
#include "offload/region.h"

namespace overspill::offload {

/// Lets a test put faults between the store and the real queue.
using QueueWrapper = std::function<std::unique_ptr<nvme::IoQueue>(std::unique_ptr<nvme::IoQueue>)>;

/// One rank's three address spaces, reserved whole at the start, and the moves between them.
/// Device and NVMe are not neighbours: a move between them takes two steps, through the host.
class Tiers {
 public:
  /// `staging` is the part of the host tier that disk I/O uses. The drives' checksums take the
  /// end of that tier. What comes before `staging` is interleaved over `nodes`, where the cores
  /// that update it are, and the rest lies near the GPU.
  Tiers(Device& device, const TierBytes& sizes, const Region& staging, const Config& config,
        const QueueWrapper& wrap_queue = {}, const std::vector<int>& nodes = {});

  std::span<std::byte> memory(const Region& region) const;

  /// Queues a move to, from or within the device.
  void copy(const Region& from, const Region& to, Stream stream);

  /// Starts a move between the host and NVMe.
  void transfer(const Region& from, const Region& to, nvme::StripedStore::Completion done);

  std::uint64_t moved(Tier from, Tier to) const { return moved_[from][to]; }
  std::size_t drives() const { return store_ ? store_->drives() : 0; }
  double checksum_seconds() const { return store_ ? store_->seconds() : 0; }
  const char* io_backend() const { return store_ ? store_->backend() : "none"; }

 private:
  /// Gives a span back to the device, in the way that it was taken.
  struct Return {
    Device* device;
    void (Device::*how)(std::span<std::byte>) noexcept;
    std::size_t bytes;
    void operator()(std::byte* start) const { (device->*how)({start, bytes}); }
  };

  Device& device_;
  TierBytes sizes_;
  std::unique_ptr<std::byte, Return> device_memory_;
  HostPool host_pool_;
  std::unique_ptr<std::byte, Return> pinned_;
  ByTier<ByTier<std::atomic<std::uint64_t>>> moved_;
  std::optional<nvme::CheckedStore> store_;
};

}  // namespace overspill::offload
