#pragma once

#include <cstdint>

#include "offload/device.h"
#include "overspill/config.h"

namespace overspill::offload {

/// A GPU keeps the page tables of pinned memory in its own: 8 bytes for each 4 KiB.
inline constexpr std::uint64_t kPinnedBytesPerTableByte = 512;

/// What a machine has free, for all of its ranks together.
struct Supply {
  DeviceInfo device;
  std::uint64_t host_bytes = 0;
  std::uint64_t nvme_bytes = 0;
  std::uint64_t ranks = 1;
};

/// What one rank may take of each tier.
struct Budget {
  TierBytes bytes;
  std::uint64_t activation_bytes = 0;
  std::uint64_t activation_overrun = 0;  ///< How much of them the device has no room for.

  /// The bytes of activations that can wait for backward in the trainer's part of the device. If no
  /// setting fixes the size of that part, it may grow at the cost of the engine's budget.
  std::uint64_t room_for_kept = 0;
  bool trainer_may_grow = false;

  /// What the device's part would gain if nothing were pinned.
  std::uint64_t page_table_bytes = 0;

  std::uint64_t ranks_on_machine = 1;
  TierBytes most;  ///< What a setting could raise each tier's part to.

  /// Set where a setting asked for more than the machine has, and the machine is the limit.
  ByTier<bool> machine_bound;
};

/// `most_to_pin` is the most host memory that a rank's job could use, if that is known.
Budget make_budget(const Config& config, const Supply& supply,
                   std::uint64_t most_to_pin = UINT64_MAX);

}  // namespace overspill::offload
