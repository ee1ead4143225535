#include "src/plan/pools.h"

#include <bit>

#include "overspill/plan.h"

namespace overspill::detail {
namespace {

constexpr std::uint64_t kUsualTile = std::uint64_t{1} << 20;
constexpr std::size_t kUpdateBuffers = 40;

/// One tile is being copied to the device, one updated and one copied back. The fourth is spare.
constexpr std::size_t kStreamedTilesInFlight = 4;

/// The size of the ring that stages updates from NVMe. In the smallest pools, all updates share it.
std::size_t& ring_of_drives(PoolSizes& pools) {
  return pools.drive_update_buffers > 0 ? pools.drive_update_buffers : pools.update_buffers;
}

/// The usual pools keep one drive busy. This multiplies them by the rank's drives, if that fits.
void deepen_for_drives(const Problem& problem, Attempt& attempt) {
  for (std::size_t drives = problem.config.nvme_dirs.size() / problem.budget.ranks_on_machine;
       drives > 1; --drives) {
    Attempt deeper = attempt;
    deeper.pools.fetch_buffers *= drives;
    deeper.pools.gradient_buffers *= drives;
    ring_of_drives(deeper.pools) *= drives;
    deeper.needed = problem.needs_of(deeper);
    if (!problem.fits(deeper)) continue;
    attempt = deeper;
    return;
  }
}

/// Gives spare host memory to buffers for optimizer state that is read ahead or written behind. It
/// takes less if the user did not set the budget, so as not to fill RAM unasked.
void use_spare_host_memory(const Problem& problem, Attempt& attempt) {
  const std::uint64_t on_disk = problem.map_of(attempt).state_bytes[Role::Optimizer][Tier::Nvme];
  const std::uint64_t spare = problem.budget.bytes[Tier::Host] - attempt.needed[Tier::Host];
  const std::uint64_t each = std::min(spare / 4, on_disk / (problem.config.host_memory ? 2 : 32));
  attempt.pools.ahead_buffers = each / (attempt.pools.tile_elements * sizeof(float));
  ring_of_drives(attempt.pools) += attempt.pools.ahead_buffers;
  attempt.needed = problem.needs_of(attempt);
}

}  // namespace

void PoolNeeds::include(const FlatKind& flat, const Placement& placement) {
  rings.include(flat, placement);
  if (placement.homes[Role::Weights] != Tier::Device) weight_slots = true;
  if (flat.trainable && placement.update_on == Side::Device &&
      placement.homes[Role::Optimizer] != Tier::Device) {
    streams_updates = true;
  }
}

std::vector<PoolSizes> pool_choices(const Problem& problem, const PoolNeeds& needs,
                                    const Recipe& recipe) {
  const bool alone = problem.layout.ranks() == 1;
  std::uint64_t largest_shard = 0;
  bool trains = false;
  for (const Flat& flat : problem.layout.flats()) {
    largest_shard = std::max(largest_shard, flat.elements);
    trains = trains || flat.trainable;
  }

  const SlotCounts fewest = fewest_slots(problem.layout.ranks());
  std::vector<SlotCounts> slots{{4, 2}, {3, 2}, {2, 2}, {2, 1}};
  std::erase_if(slots, [&](const SlotCounts& counts) {
    return counts.weights < fewest.weights || counts.gradients < fewest.gradients;
  });
  slots.erase(slots.begin(),
              slots.begin() + std::min<long>(recipe.slots_given_up, std::ssize(slots) - 1));
  const std::uint64_t least_tile = std::max(problem.tuning.tile_elements, kernels::kNormBlock);
  const std::uint64_t most_tile =
      problem.tuning.tile_elements != 0
          ? least_tile
          : std::max(least_tile, std::min(std::bit_ceil(largest_shard), kUsualTile) >>
                                     std::max(0, recipe.tile_cuts - 1));
  // A ring that is needed at all gets enough buffers for several tiles in flight.
  const auto roomy = [](std::size_t least, std::size_t usual) {
    return least == 0 ? 0 : std::max(least, usual);
  };
  const RingNeeds& rings = needs.rings;

  std::vector<PoolSizes> choices;
  PoolSizes pools{.lockstep = recipe.lockstep};
  // A trainer that writes its gradients in leases needs a slot beside the group's sum.
  const bool copies = problem.config.workload && problem.config.workload->copies_gradients;
  const std::size_t beside_sum = recipe.lockstep > 1 && !copies ? 1 : 0;
  for (const auto& [weight_slots, gradient_slots] : slots) {
    pools.weight_slots =
        needs.weight_slots ? std::min(weight_slots, problem.layout.units() + (alone ? 0 : 1)) : 0;
    pools.gradient_slots = trains ? gradient_slots + beside_sum : 0;
    pools.device_buffers =
        roomy(rings.device, needs.streams_updates ? kStreamedTilesInFlight * rings.device : 4);
    pools.fetch_buffers = 8;
    pools.gradient_buffers = roomy(rings.gradient, 8);
    pools.update_buffers = roomy(rings.update, rings.drive_update > 0 ? 12 : kUpdateBuffers);
    pools.drive_update_buffers = roomy(rings.drive_update, kUpdateBuffers);
    const std::size_t buffers = pools.fetch_buffers + pools.gradient_buffers +
                                pools.update_buffers + pools.drive_update_buffers;
    for (pools.tile_elements = most_tile; pools.tile_elements >= least_tile;
         pools.tile_elements /= 2) {
      const std::uint64_t staging = buffers * pools.tile_elements * sizeof(float);
      if (staging <= problem.budget.bytes[Tier::Host] / 2) choices.push_back(pools);
    }
  }
  pools.tile_elements = least_tile;
  pools.device_buffers = roomy(rings.device, 4);
  pools.fetch_buffers = 1;
  pools.gradient_buffers = rings.gradient;
  pools.update_buffers = std::max(rings.update, rings.drive_update);
  pools.drive_update_buffers = 0;
  choices.push_back(pools);
  return choices;
}

std::optional<PoolSizes> with_wider_tiles(const Problem& problem, PoolSizes pools) {
  constexpr std::size_t kFactor = 4;
  if (problem.tuning.tile_elements != 0 || pools.tile_elements < kUsualTile) return std::nullopt;
  pools.tile_elements *= kFactor;
  pools.fetch_buffers /= kFactor;
  pools.gradient_buffers /= kFactor;
  if (pools.update_buffers > 0) pools.update_buffers = kUpdateBuffers / kFactor;
  pools.drive_update_buffers = 0;
  return pools;
}

void deepen_pools(const Problem& problem, Attempt& attempt) {
  if (problem.tuning.smallest_pools || attempt.needed[Tier::Nvme] == 0) return;
  deepen_for_drives(problem, attempt);
  use_spare_host_memory(problem, attempt);
}

}  // namespace overspill::detail
