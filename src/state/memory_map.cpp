#include "src/state/memory_map.h"

#include <algorithm>

#include "kernels/kernels.h"
#include "nvme/checked_store.h"

namespace overspill::detail {
namespace {

/// Appends a whole flat to a slot that has `used` bytes so far.
Array append(std::uint64_t& used, const Flat& flat, DType dtype) {
  const Region region{Tier::Device, used, flat.elements * size_of(dtype)};
  used += region.bytes;
  return {region, element_type(dtype)};
}

std::uint64_t sums_bytes(const Cells& cell) {
  return round_up(cell.shard.count, kernels::kNormBlock) / kernels::kNormBlock * sizeof(double);
}

}  // namespace

std::uint64_t footprint(const Cells& cell, Role role) {
  std::uint64_t bytes = 0;
  for (const PlaneSpec& spec : kPlanes)
    bytes += spec.role == role ? footprint(cell[spec.plane]) : 0;
  return bytes;
}

MemoryMap::MemoryMap(const Layout& layout, const Config& config, int rank, int stage,
                     const std::vector<Placement>& placements, const PoolSizes& sizes)
    : rank(rank),
      replicated(replicated_at(stage, layout.ranks())),
      shards(replicated[Role::Optimizer] ? 1 : layout.ranks()),
      moments(config.moments),
      tile_elements(sizes.tile_elements),
      lockstep(sizes.lockstep),
      cells(layout.flats().size()) {
  std::uint64_t weight_slot_bytes = 0;
  std::uint64_t gradient_slot_bytes = 0;
  std::uint64_t all_sums_bytes = 0;
  for (std::size_t unit = 0; unit < layout.units(); ++unit) {
    std::uint64_t weights = 0;
    std::uint64_t gradients = 0;
    std::uint64_t leased = 0;
    for (const std::size_t index : layout.flats_of(unit)) {
      const Flat& flat = layout.flat(index);
      Cells& cell = cells[index] = place_flat(flat, placements[unit], config.gradient_dtype);
      cell.in_weight_slot = append(weights, flat, flat.dtype);
      if (!flat.trainable) continue;
      const DType given = widened(flat.dtype, config.reduce_dtype);
      cell.in_gradient_lease = append(leased, flat, given);
      cell.in_gradient_slot =
          append(gradients, flat, lockstep > 1 ? widened(given, config.gradient_dtype) : given);
      cell.host_sums = {Tier::Host, all_sums_bytes, sums_bytes(cell)};
      all_sums_bytes += cell.host_sums.bytes;
    }
    const bool whole = layout.ranks() == 1 || replicated[Role::Weights];
    resident.push_back(whole && placements[unit].homes[Role::Weights] == Tier::Device);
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

  const ActivationPages& pages = sizes.activations;
  activation_window = take_pool(Tier::Device, pages.window, pages.page_bytes);
  for (const Tier tier : kTiers) {
    activation_homes[tier] = take_pool(tier, pages.homes[tier], pages.page_bytes);
  }

  const std::uint64_t buffer_bytes = tile_elements * sizeof(float);
  weight_slots = take_pool(Tier::Device, sizes.weight_slots, weight_slot_bytes);
  gradient_slots = take_pool(Tier::Device, sizes.gradient_slots, gradient_slot_bytes);
  device_buffers = take_pool(Tier::Device, sizes.device_buffers, buffer_bytes);
  fetch_buffers = take_pool(Tier::Host, sizes.fetch_buffers, buffer_bytes);
  gradient_buffers = take_pool(Tier::Host, sizes.gradient_buffers, buffer_bytes);
  update_buffers = take_pool(Tier::Host, sizes.update_buffers, buffer_bytes);
  drive_update_buffers = take_pool(Tier::Host, sizes.drive_update_buffers, buffer_bytes);
  ahead_buffers = take_pool(Tier::Host, sizes.ahead_buffers, buffer_bytes);
  activation_buffers = take_pool(Tier::Host, pages.buffers, pages.page_bytes);
  const std::uint64_t start = fetch_buffers.whole.offset;
  staging = {Tier::Host, start, total_bytes[Tier::Host] - start};
  take(Tier::Host, nvme::CheckedStore::table_bytes(total_bytes[Tier::Nvme]));
}

Region MemoryMap::take(Tier tier, std::uint64_t bytes) {
  const Region region{tier, total_bytes[tier], bytes};
  total_bytes[tier] += round_up(bytes, nvme::kAlignment);
  return region;
}

Pool MemoryMap::take_pool(Tier tier, std::size_t count, std::uint64_t bytes_each) {
  return {take(tier, count * bytes_each), count};
}

Cells MemoryMap::place_flat(const Flat& flat, const Placement& placement, Precision gradients) {
  Cells cell;
  const std::uint64_t part = flat.elements / static_cast<std::uint64_t>(shards);
  cell.shard = {part * static_cast<std::uint64_t>(rank % shards), part};
  cell.accumulate_on = placement.accumulate_on;
  cell.update_on = placement.update_on;
  cell.uses_drives = placement.uses_drives();
  for (const TypedPlane& typed :
       planes_of({flat.dtype, flat.trainable, gradients, moments, flat.moment_count})) {
    const Tier home = spec_of(typed.plane).home(placement.homes[typed.role]);
    const std::uint64_t elements = replicated[typed.role] ? flat.elements : part;
    const Array& array = cell[typed.plane] = {take(home, typed.bytes_of(elements)), typed.type};
    take(home, footprint(array) - round_up(array.region.bytes, nvme::kAlignment));
    state_bytes[typed.role][home] += footprint(array);
  }
  if (!flat.trainable) return cell;
  const auto copy_of_gradient = [&](Tier tier) {
    return Array{take(tier, part * cell.gradient.width()), cell.gradient.type};
  };
  cell.moments_due = placement.moments_due;
  if (placement.moments_due == MomentsDue::BeforeNextStep) {
    cell.kept_gradient = copy_of_gradient(placement.homes[Role::Optimizer]);
  }
  if (placement.reduces_early) cell.unreduced_gradient = copy_of_gradient(Tier::Device);
  return cell;
}

}  // namespace overspill::detail
