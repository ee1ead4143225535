#include "src/plan/memory_map.h"

#include <algorithm>

#include "kernels/kernels.h"
#include "nvme/io_queue.h"

namespace overspill::detail {
namespace {

DType widened(DType dtype, Precision precision) {
  return precision == Precision::Float32 ? DType::Float32 : dtype;
}

/// Appends a whole flat to a slot that has `used` bytes so far.
Array append(std::uint64_t& used, const Flat& flat, DType dtype) {
  const Region region{Tier::Device, used, flat.elements * size_of(dtype)};
  used += region.bytes;
  return {region, dtype};
}

std::uint64_t sums_bytes(const Cells& cell) {
  return round_up(cell.shard.count, kernels::kNormBlock) / kernels::kNormBlock * sizeof(double);
}

}  // namespace

MemoryMap::MemoryMap(const Layout& layout, const Config& config, int rank, Replication replication,
                     const std::vector<Homes>& homes, const PoolSizes& sizes)
    : rank(rank),
      replicated(replication),
      tile_elements(sizes.tile_elements),
      cells(layout.flats().size()) {
  const auto ranks = static_cast<std::uint64_t>(layout.ranks());
  std::uint64_t weight_slot_bytes = 0;
  std::uint64_t gradient_slot_bytes = 0;
  std::uint64_t all_sums_bytes = 0;
  for (std::size_t unit = 0; unit < layout.units(); ++unit) {
    std::uint64_t weights = 0;
    std::uint64_t gradients = 0;
    for (const std::size_t index : layout.flats_of(unit)) {
      const Flat& flat = layout.flat(index);
      Cells& cell = cells[index] = place_flat(flat, ranks, homes[unit], config);
      cell.in_weight_slot = append(weights, flat, flat.dtype);
      if (!flat.trainable) continue;
      cell.in_gradient_slot = append(gradients, flat, widened(flat.dtype, config.reduce_dtype));
      cell.host_sums = {Tier::Host, all_sums_bytes, sums_bytes(cell)};
      all_sums_bytes += cell.host_sums.bytes;
    }
    resident.push_back(homes[unit].weights == Tier::Device && (ranks == 1 || replicated.weights));
    weight_slot_bytes = std::max(weight_slot_bytes, weights);
    gradient_slot_bytes = std::max(gradient_slot_bytes, gradients);
  }

  const Region device_sums = take(Tier::Device, all_sums_bytes);
  const Region host_sums = take(Tier::Host, all_sums_bytes);
  totals = take(Tier::Host, cells.size() * sizeof(double));
  for (std::size_t index = 0; index < cells.size(); ++index) {
    Cells& cell = cells[index];
    cell.device_sums = device_sums.slice(cell.host_sums.offset, cell.host_sums.bytes);
    cell.host_sums = host_sums.slice(cell.host_sums.offset, cell.host_sums.bytes);
    cell.total = totals.slice(index * sizeof(double), sizeof(double));
  }

  const std::uint64_t buffer_bytes = tile_elements * sizeof(float);
  weight_slots = take_pool(Tier::Device, sizes.weight_slots, weight_slot_bytes);
  gradient_slots = take_pool(Tier::Device, sizes.gradient_slots, gradient_slot_bytes);
  device_buffers = take_pool(Tier::Device, sizes.device_buffers, buffer_bytes);
  fetch_buffers = take_pool(Tier::Host, sizes.fetch_buffers, buffer_bytes);
  gradient_buffers = take_pool(Tier::Host, sizes.gradient_buffers, buffer_bytes);
  update_buffers = take_pool(Tier::Host, sizes.update_buffers, buffer_bytes);
  ahead_buffers = take_pool(Tier::Host, sizes.ahead_buffers, buffer_bytes);
  const std::uint64_t start = fetch_buffers.whole.offset;
  staging = {Tier::Host, start, total_bytes[Tier::Host] - start};
}

Region MemoryMap::take(Tier tier, std::uint64_t bytes) {
  const Region region{tier, total_bytes[tier], bytes};
  total_bytes[tier] += round_up(bytes, nvme::kAlignment);
  return region;
}

Pool MemoryMap::take_pool(Tier tier, std::size_t count, std::uint64_t bytes_each) {
  return {take(tier, count * bytes_each), count};
}

Cells MemoryMap::place_flat(const Flat& flat, std::uint64_t ranks, const Homes& homes,
                            const Config& config) {
  Cells cell;
  const std::uint64_t part = flat.elements / ranks;
  cell.shard = replicated.optimizer ? Extent{0, flat.elements}
                                    : Extent{part * static_cast<std::uint64_t>(rank), part};
  const auto plane = [&](TierBytes& tally, Tier tier, DType dtype, bool whole = false) {
    const Array array{take(tier, (whole ? flat.elements : cell.shard.count) * size_of(dtype)),
                      dtype};
    take(tier, footprint(array) - array.region.bytes);
    tally[tier] += footprint(array);
    return array;
  };
  cell.weight = plane(weight_bytes, homes.weights, flat.dtype, replicated.weights);
  cell.weight_shard = replicated.weights ? cell.weight[cell.shard] : cell.weight;
  if (!flat.trainable) return cell;

  cell.gradient = plane(gradient_bytes, homes.gradients, widened(flat.dtype, config.gradient_dtype),
                        replicated.gradients);
  cell.gradient_shard = replicated.gradients ? cell.gradient[cell.shard] : cell.gradient;
  if (flat.dtype == DType::BFloat16) {
    cell.remainder = plane(optimizer_bytes, homes.optimizer, DType::BFloat16);
  }
  cell.exp_avg = plane(optimizer_bytes, homes.optimizer, DType::Float32);
  cell.exp_avg_sq = plane(optimizer_bytes, homes.optimizer, DType::Float32);
  return cell;
}

}  // namespace overspill::detail
