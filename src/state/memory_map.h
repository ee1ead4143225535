#pragma once

#include <vector>

#include "src/state/placement.h"

namespace overspill::detail {

/// The room for activations that are put away, in pages. See `ActivationSchedule`.
struct ActivationPages {
  std::uint64_t page_bytes = 0;
  ByTier<std::size_t> homes;  ///< None is on the device.
  std::size_t window = 0;
  std::size_t buffers = 0;  ///< In RAM, between the window and the drives.

  bool operator==(const ActivationPages&) const = default;
};

/// The numbers of slots and staging buffers. A buffer holds one tile of one plane.
struct PoolSizes {
  std::uint64_t tile_elements = 0;
  std::size_t weight_slots = 0;
  std::size_t gradient_slots = 0;
  std::size_t device_buffers = 0;
  std::size_t fetch_buffers = 0;
  std::size_t gradient_buffers = 0;
  std::size_t update_buffers = 0;
  std::size_t drive_update_buffers = 0;
  std::size_t ahead_buffers = 0;
  ActivationPages activations;
  int lockstep = 1;  ///< Above 1, a gradient slot also holds the sum over a group.

  bool operator==(const PoolSizes&) const = default;
};

/// Equal regions, side by side.
struct Pool {
  Region whole;
  std::size_t count = 0;

  Region operator[](std::size_t index) const {
    return whole.slice(whole.bytes / count * index, whole.bytes / count);
  }
};

/// Where one flat's planes are on this rank. A replicated plane is the whole flat, and any other is
/// the shard.
struct Cells : PlaneArrays {
  Extent shard;  ///< The part of the flat that this rank updates.
  Side accumulate_on = Side::Device;
  Side update_on = Side::Device;
  MomentsDue moments_due = MomentsDue::WithWeights;
  bool uses_drives = false;

  /// Copies of the gradient's shard, which are empty unless the placement asks for them.
  Array kept_gradient;       ///< For moments that are due only before the next step.
  Array unreduced_gradient;  ///< For taking back an early reduction.

  Array in_weight_slot;  ///< The whole flat, from the start of a slot.
  Array in_gradient_slot;
  Array in_gradient_lease;  ///< The same in the trainer's type, which a group's sum may exceed.

  Region device_sums;  ///< The squares of the gradient shard, as a double for each block.
  Region host_sums;
  Region total;  ///< Their sum.

  Array shard_of(Plane plane) const {
    const Array& stored = (*this)[plane];
    return stored.size() > shard.count ? stored[shard] : stored;
  }
};

/// What a plane takes, in whole pages. Arrays that lie a large power of two apart evict each other
/// from the caches, which makes Adam three times slower on Zen 3, so a plane of such a size gets a
/// gap.
inline std::uint64_t footprint(const Array& plane) {
  const std::uint64_t bytes = round_up(plane.region.bytes, 4096);
  return bytes + (bytes > 0 && bytes % (std::uint64_t{1} << 26) == 0 ? 3 * 4096 : 0);
}

/// What the planes of a role take, of one flat.
std::uint64_t footprint(const Cells& cell, Role role);

/// Gives every byte its address.
struct MemoryMap {
  /// `placements` is by unit.
  MemoryMap(const Layout& layout, const Config& config, int rank, int stage,
            const std::vector<Placement>& placements, const PoolSizes& sizes);

  int rank;
  ByRole<bool> replicated;
  int shards;  ///< How many ranks update different parts of a flat: all of them, or one at stage 0.
  MomentType moments;
  std::uint64_t tile_elements;
  int lockstep;
  std::vector<Cells> cells;    ///< By flat.
  std::vector<bool> resident;  ///< By unit: its weights are used where they live, with no slot.

  Pool weight_slots;
  Pool gradient_slots;
  Pool device_buffers;
  Pool fetch_buffers;
  Pool gradient_buffers;
  Pool update_buffers;
  Pool drive_update_buffers;
  Pool ahead_buffers;
  Pool activation_buffers;
  Pool activation_window;
  ByTier<Pool> activation_homes;
  Region staging;  ///< All the host buffers.
  Region totals;   ///< Every flat's `total`, in order.

  ByRole<TierBytes> state_bytes;
  TierBytes total_bytes;

  std::uint64_t state_bytes_on(Tier tier) const {
    std::uint64_t bytes = 0;
    for (const TierBytes& of_role : state_bytes.values) bytes += of_role[tier];
    return bytes;
  }

 private:
  Region take(Tier tier, std::uint64_t bytes);
  Pool take_pool(Tier tier, std::size_t count, std::uint64_t bytes_each);
  Cells place_flat(const Flat& flat, const Placement& placement, Precision gradients);
};

/// Turns an array whose offset counts from the start of a slot into its place in this slot.
inline Array in_slot(const Array& array, const Region& slot) {
  return {slot.slice(array.region.offset, array.region.bytes), array.type};
}

}  // namespace overspill::detail
