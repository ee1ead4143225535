#include "src/plan/planner.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "kernels/kernels.h"
#include "overspill/error.h"
#include "src/plan/explanations.h"

namespace overspill::detail {
namespace {

constexpr std::uint64_t kUsualTile = std::uint64_t{1} << 20;

/// What `auto` may move off the device. Keeping more there also needs fewer pools.
enum class Spill : std::uint8_t { Nothing, AllButWeights, Anything };

/// Decides where a unit's arithmetic runs: beside the planes that it writes most of.
Placement placement_for(const ByRole<Tier>& homes) {
  const auto beside = [](Tier home) { return home == Tier::Device ? Side::Device : Side::Host; };
  return {homes, beside(homes[Role::Gradients]), beside(homes[Role::Optimizer])};
}

class Planner {
 public:
  Planner(const Problem& problem, const Tuning& tuning)
      : problem_(problem),
        layout_(problem.layout),
        config_(problem.config),
        budget_(problem.budget),
        tuning_(tuning) {}

  Planned run() const {
    if (config_.stage) {
      require_sharding(*config_.stage);
    } else {
      for (int stage = 0; stage < 3; ++stage) {
        if (problem_.first_unsharded(stage) != nullptr) continue;
        const Attempt attempt = best(stage, Spill::Nothing);
        if (fits(attempt)) return finish(attempt);
      }
    }
    std::vector<Attempt> failed;
    for (const Spill spill : {Spill::Nothing, Spill::AllButWeights, Spill::Anything}) {
      const Attempt attempt = best(config_.stage.value_or(3), spill);
      if (fits(attempt)) return finish(attempt);
      failed.push_back(attempt);
    }
    // The device's shortfall is the one that no other tier can make up for.
    const auto nearest =
        std::min_element(failed.rbegin(), failed.rend(), [&](const auto& a, const auto& b) {
          return problem_.shortfall(a, Tier::Device) < problem_.shortfall(b, Tier::Device);
        });
    throw CapacityError(explain_misfit(problem_, *nearest));
  }

 private:
  void require_sharding(int stage) const {
    const RoleSpec* role = problem_.first_unsharded(stage);
    if (role == nullptr || layout_.ranks() == 1) return;
    throw ConfigError(fmt::format(
        "Stage {} keeps the {} whole on each of the {} ranks, and only shards can leave the "
        "device. Use stage={} or stage=auto.",
        stage, role->name, layout_.ranks(), role->first_sharding_stage));
  }

  bool fits(const Attempt& attempt) const {
    return std::all_of(kTiers.begin(), kTiers.end(),
                       [&](Tier tier) { return problem_.shortfall(attempt, tier) == 0; });
  }

  /// The attempt with the roomiest pools that fit, or else the one with the smallest.
  Attempt best(int stage, Spill spill) const {
    const std::vector<PoolSizes> choices = pool_choices(stage, spill);
    Attempt smallest = place(stage, spill, choices.back());
    if (!fits(smallest) || tuning_.smallest_pools) return smallest;
    for (const PoolSizes& pools : choices) {
      Attempt attempt = place(stage, spill, pools);
      if (fits(attempt)) return attempt;
    }
    return smallest;
  }

  /// The home that a role has in every unit, or none if `auto` may choose for each.
  std::optional<Tier> fixed_home(const RoleSpec& role, int stage, Spill spill) const {
    if (config_.*role.home) return config_.*role.home;
    const bool may_spill =
        spill == Spill::Anything || (spill == Spill::AllButWeights && role.role != Role::Weights);
    if (may_spill && !replicated_at(stage, layout_.ranks())[role.role]) return std::nullopt;
    return Tier::Device;
  }

  /// Pools are sized before units are placed, so they must serve every placement that may come up.
  RingNeeds ring_needs(int stage, Spill spill) const {
    std::vector<ByRole<Tier>> possible(1);
    for (const RoleSpec& role : kRoles) {
      const std::optional<Tier> fixed = fixed_home(role, stage, spill);
      for (ByRole<Tier> homes : std::exchange(possible, {})) {
        for (const Tier tier : kTiers) {
          homes[role.role] = tier;
          const bool exists = tier != Tier::Nvme || !config_.nvme_dirs.empty();
          if (fixed ? tier == *fixed : exists) possible.push_back(homes);
        }
      }
    }
    std::set<DType> trained;
    for (const Flat& flat : layout_.flats()) {
      if (flat.trainable) trained.insert(flat.dtype);
    }
    RingNeeds needs;
    for (const DType dtype : trained) {
      for (const ByRole<Tier>& homes : possible) needs.include({dtype}, placement_for(homes));
    }
    return needs;
  }

  /// From roomy to the least with which every schedule still finishes.
  std::vector<PoolSizes> pool_choices(int stage, Spill spill) const {
    const bool alone = layout_.ranks() == 1;
    const bool whole = alone || replicated_at(stage, layout_.ranks())[Role::Weights];
    const bool needs_slots =
        !whole || fixed_home(spec_of(Role::Weights), stage, spill) != Tier::Device;
    const RingNeeds needs = ring_needs(stage, spill);
    std::uint64_t largest_shard = 0;
    bool trains = false;
    for (const Flat& flat : layout_.flats()) {
      largest_shard = std::max(largest_shard, flat.elements);
      trains = trains || flat.trainable;
    }

    // With several ranks, one slot of each kind stays free to serve a rank that took another path.
    using Slots = std::pair<std::size_t, std::size_t>;
    const std::vector<Slots> slot_choices = alone
                                                ? std::vector<Slots>{{4, 2}, {3, 2}, {2, 2}, {2, 1}}
                                                : std::vector<Slots>{{4, 2}, {3, 2}};
    const std::uint64_t least_tile = std::max(tuning_.tile_elements, kernels::kNormBlock);
    const std::uint64_t most_tile =
        tuning_.tile_elements != 0
            ? least_tile
            : std::clamp(std::bit_ceil(largest_shard), least_tile, kUsualTile);
    const auto when = [](bool needed, std::size_t count) { return needed ? count : 0; };
    // Room for several tiles in flight.
    const auto roomy = [](std::size_t least, std::size_t usual) {
      return least == 0 ? 0 : std::max(least, usual);
    };

    std::vector<PoolSizes> choices;
    for (const auto& [weight_slots, gradient_slots] : slot_choices) {
      PoolSizes pools;
      pools.weight_slots =
          when(needs_slots, std::min(weight_slots, layout_.units() + (alone ? 0 : 1)));
      pools.gradient_slots = when(trains, gradient_slots);
      pools.device_buffers = roomy(needs.device, 4);
      pools.fetch_buffers = 8;
      pools.gradient_buffers = roomy(needs.gradient, 8);
      pools.update_buffers = roomy(needs.update, 40);
      const std::size_t buffers =
          pools.fetch_buffers + pools.gradient_buffers + pools.update_buffers;
      for (pools.tile_elements = most_tile; pools.tile_elements >= least_tile;
           pools.tile_elements /= 2) {
        const std::uint64_t staging = buffers * pools.tile_elements * sizeof(float);
        if (staging <= budget_.bytes[Tier::Host] / 2) choices.push_back(pools);
      }
      pools.tile_elements = least_tile;
      pools.fetch_buffers = 1;
      pools.gradient_buffers = needs.gradient;
      pools.update_buffers = needs.update;
      if (weight_slots == slot_choices.back().first &&
          gradient_slots == slot_choices.back().second) {
        choices.push_back(pools);
      }
    }
    return choices;
  }

  Attempt place(int stage, Spill spill, const PoolSizes& pools) const {
    Attempt attempt{stage, std::vector<Placement>(layout_.units()), pools, {}};
    const MemoryMap sized = problem_.map_of(attempt);
    attempt.needed = sized.total_bytes;
    attempt.needed[Tier::Device] -= sized.state_bytes_on(Tier::Device);
    std::vector<ByRole<Tier>> homes(layout_.units());
    // Roles with a fixed home go first, and `auto` fills what they leave.
    for (const bool placing_fixed : {true, false}) {
      for (const RoleSpec& role : kRoles) {
        const std::optional<Tier> fixed = fixed_home(role, stage, spill);
        if (fixed.has_value() != placing_fixed) continue;
        for (std::size_t unit = 0; unit < layout_.units(); ++unit) {
          std::uint64_t bytes = 0;
          for (const std::size_t flat : layout_.flats_of(unit)) {
            bytes += footprint(sized.cells[flat], role.role);
          }
          const Tier tier = fixed ? *fixed : fastest_with_room(attempt.needed, bytes);
          homes[unit][role.role] = tier;
          attempt.needed[tier] += bytes;
        }
      }
    }
    std::transform(homes.begin(), homes.end(), attempt.placements.begin(), placement_for);
    return attempt;
  }

  Tier fastest_with_room(const TierBytes& used, std::uint64_t bytes) const {
    if (used[Tier::Device] + bytes <= budget_.bytes[Tier::Device]) return Tier::Device;
    const bool host_has_room = used[Tier::Host] + bytes <= budget_.bytes[Tier::Host];
    return host_has_room || config_.nvme_dirs.empty() ? Tier::Host : Tier::Nvme;
  }

  /// The usual pools keep one drive busy. A rank with several to itself needs that much for each.
  void deepen_for_drives(Attempt& attempt) const {
    if (attempt.needed[Tier::Nvme] == 0) return;
    for (std::size_t drives = config_.nvme_dirs.size() / budget_.ranks_on_machine; drives > 1;
         --drives) {
      Attempt deeper = attempt;
      deeper.pools.fetch_buffers *= drives;
      deeper.pools.gradient_buffers *= drives;
      deeper.pools.update_buffers *= drives;
      deeper.needed = problem_.map_of(deeper).total_bytes;
      if (!fits(deeper)) continue;
      attempt = deeper;
      return;
    }
  }

  /// Spare host memory takes optimizer state that is read ahead or written behind. A budget that
  /// the user did not set is no invitation to fill RAM, so less of it is used.
  void use_spare_host_memory(Attempt& attempt) const {
    const std::uint64_t on_disk = problem_.map_of(attempt).state_bytes[Role::Optimizer][Tier::Nvme];
    const std::uint64_t spare = budget_.bytes[Tier::Host] - attempt.needed[Tier::Host];
    const std::uint64_t each = std::min(spare / 4, on_disk / (config_.host_memory ? 2 : 32));
    attempt.pools.ahead_buffers = each / (attempt.pools.tile_elements * sizeof(float));
    attempt.pools.update_buffers += attempt.pools.ahead_buffers;
  }

  /// Only drives need many tiles in flight. Without them, the same staging makes fewer and larger
  /// tiles, and so fewer operations, each of which takes time from Adam's cores.
  void widen_tiles(Attempt& attempt) const {
    constexpr std::size_t kFactor = 4;
    if (attempt.needed[Tier::Nvme] > 0 || attempt.pools.tile_elements < kUsualTile) return;
    Attempt wider = attempt;
    wider.pools.tile_elements *= kFactor;
    wider.pools.fetch_buffers /= kFactor;
    wider.pools.gradient_buffers /= kFactor;
    wider.pools.update_buffers /= kFactor;
    wider.needed = problem_.map_of(wider).total_bytes;
    if (fits(wider)) attempt = wider;
  }

  Planned finish(Attempt attempt) const {
    if (!tuning_.smallest_pools) {
      deepen_for_drives(attempt);
      use_spare_host_memory(attempt);
    }
    if (tuning_.tile_elements == 0) widen_tiles(attempt);
    Planned result{{}, problem_.map_of(attempt)};
    Plan& plan = result.plan;
    plan.stage = attempt.stage;
    plan.ranks = layout_.ranks();
    for (const Flat& flat : layout_.flats()) {
      for (const Member& member : flat.members) {
        plan.parameters += member.extent.count;
        plan.trainable_parameters += flat.trainable ? member.extent.count : 0;
      }
    }
    for (const RoleSpec& role : kRoles) plan.*role.bytes = result.map.state_bytes[role.role];
    plan.total_bytes = result.map.total_bytes;
    plan.budget_bytes = budget_.bytes;
    plan.activation_bytes = budget_.activation_bytes;
    const std::size_t slots = attempt.pools.weight_slots;
    plan.weight_leases = slots == 0 ? layout_.units() : slots - (plan.ranks > 1 ? 1 : 0);
    plan.reason = explain_choice(problem_, attempt, plan);
    return result;
  }

  const Problem& problem_;
  const Layout& layout_;
  const Config& config_;
  const offload::Budget& budget_;
  Tuning tuning_;
};

}  // namespace

Planned make_plan(const Layout& layout, const Config& config, const offload::Budget& budget,
                  int rank, const Tuning& tuning) {
  return Planner({layout, config, budget, rank}, tuning).run();
}

}  // namespace overspill::detail
