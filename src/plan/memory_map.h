#pragma once

#include <vector>

#include "offload/region.h"
#include "overspill/config.h"
#include "src/plan/layout.h"

namespace overspill::detail {

using offload::Region;

/// A region, read as elements.
struct Array {
  Region region;
  DType dtype = DType::Float32;

  std::uint64_t size() const { return region.bytes / size_of(dtype); }
  Tier tier() const { return region.tier; }
  Array operator[](const Extent& part) const {
    return {region.slice(part.first * size_of(dtype), part.count * size_of(dtype)), dtype};
  }
};

/// Which planes every rank holds whole. That is all that a ZeRO stage means.
struct Replication {
  bool weights = false;
  bool gradients = false;
  bool optimizer = false;

  static Replication of(int stage, int ranks) {
    return ranks == 1 ? Replication{} : Replication{stage < 3, stage < 2, stage < 1};
  }
};

/// The home tiers of one unit's planes.
struct Homes {
  Tier weights = Tier::Device;
  Tier gradients = Tier::Device;
  Tier optimizer = Tier::Device;
};

/// How much is set aside for data on the move. A buffer holds one tile of one plane.
struct PoolSizes {
  std::uint64_t tile_elements = 0;
  std::size_t weight_slots = 0;
  std::size_t gradient_slots = 0;
  std::size_t device_buffers = 0;
  std::size_t fetch_buffers = 0;
  std::size_t gradient_buffers = 0;
  std::size_t update_buffers = 0;
  std::size_t ahead_buffers = 0;
};

/// Equal regions, side by side.
struct Pool {
  Region whole;
  std::size_t count = 0;

  Region operator[](std::size_t index) const {
    return whole.slice(whole.bytes / count * index, whole.bytes / count);
  }
};

/// Where one flat's planes are on this rank. Frozen flats have only weights.
struct Cells {
  Extent shard;  ///< The part of the flat that this rank updates.

  Array weight;  ///< As stored: the whole flat if the plane is replicated, or else the shard.
  Array gradient;

  Array weight_shard;
  Array gradient_shard;
  Array remainder;  ///< 16-bit integers, described as bf16 for their width. Empty for fp32.
  Array exp_avg;
  Array exp_avg_sq;

  Array in_weight_slot;  ///< The whole flat, from the start of a slot.
  Array in_gradient_slot;

  Region device_sums;  ///< The squares of the gradient shard, as a double for each block.
  Region host_sums;
  Region total;  ///< Their sum.
};

/// What a plane takes. Arrays that lie a large power of two apart evict each other from the
/// caches, which makes Adam three times slower on Zen 3, so a plane of such a size gets a gap.
inline std::uint64_t footprint(const Array& plane) {
  const std::uint64_t bytes = plane.region.bytes;
  return bytes + (bytes > 0 && bytes % (std::uint64_t{1} << 26) == 0 ? 3 * 4096 : 0);
}

/// Gives every byte its address.
struct MemoryMap {
  MemoryMap(const Layout& layout, const Config& config, int rank, Replication replication,
            const std::vector<Homes>& homes, const PoolSizes& sizes);

  int rank;
  Replication replicated;
  std::uint64_t tile_elements;
  std::vector<Cells> cells;    ///< By flat.
  std::vector<bool> resident;  ///< By unit: its weights are used where they live, with no slot.

  Pool weight_slots;
  Pool gradient_slots;
  Pool device_buffers;
  Pool fetch_buffers;
  Pool gradient_buffers;
  Pool update_buffers;
  Pool ahead_buffers;
  Region staging;  ///< All the host buffers.
  Region totals;   ///< Every flat's `total`, in order.

  TierBytes weight_bytes;
  TierBytes gradient_bytes;
  TierBytes optimizer_bytes;
  TierBytes total_bytes;

 private:
  Region take(Tier tier, std::uint64_t bytes);
  Pool take_pool(Tier tier, std::size_t count, std::uint64_t bytes_each);
  Cells place_flat(const Flat& flat, std::uint64_t ranks, const Homes& homes, const Config& config);
};

/// An array that was given from the start of a slot, in one particular slot.
inline Array in_slot(const Array& array, const Region& slot) {
  return {slot.slice(array.region.offset, array.region.bytes), array.dtype};
}

}  // namespace overspill::detail
