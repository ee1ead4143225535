#include "src/plan/placer.h"

#include <numeric>
#include <set>
#include <utility>

#include "nvme/checked_store.h"
#include "src/plan/pools.h"

namespace overspill::detail {
namespace {

using Sizes = std::vector<std::uint64_t>;

std::uint64_t sum_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0});
}

/// Picks units whose sizes fill `room`. The first units get `front` of it, and the others that
/// are picked lie evenly along the model.
std::vector<bool> pick(const Sizes& sizes, std::uint64_t room, int front) {
  std::vector<bool> picked(sizes.size());
  const double at_front = static_cast<double>(room) * front / kWhole;
  const double rate = (static_cast<double>(room) - at_front) /
                      std::max(1.0, static_cast<double>(sum_of(sizes)) - at_front);
  double seen = 0;
  std::uint64_t taken = 0;
  for (const bool using_what_is_left : {false, true}) {
    for (std::size_t unit = 0; unit < sizes.size(); ++unit) {
      const auto size = static_cast<double>(sizes[unit]);
      seen += size;
      const double due = at_front + rate * std::max(0.0, seen - at_front);
      const bool in_turn = front == kWhole || static_cast<double>(taken) + size / 2 <= due;
      if (picked[unit] || taken + sizes[unit] > room || !(in_turn || using_what_is_left)) continue;
      picked[unit] = true;
      taken += sizes[unit];
    }
  }
  return picked;
}

Side beside(Tier home) {
  return home == Tier::Device ? Side::Device : Side::Host;
}

class Placer {
 public:
  Placer(const Problem& problem, const Recipe& recipe)
      : problem_(problem),
        layout_(problem.layout),
        recipe_(recipe),
        replicated_(replicated_at(recipe.stage, layout_.ranks())) {
    const MemoryMap map = problem.map_of({recipe.stage, std::vector<Placement>(layout_.units())});
    for (const RoleSpec& role : kRoles) {
      bytes_[role.role].resize(layout_.units());
      for (std::size_t flat = 0; flat < map.cells.size(); ++flat) {
        bytes_[role.role][layout_.flat(flat).unit] += footprint(map.cells[flat], role.role);
      }
    }
    always_in_ram_.resize(layout_.units());
    for (std::size_t flat = 0; flat < map.cells.size(); ++flat) {
      for (const PlaneSpec& spec : kPlanes) {
        if (spec.slowest != Tier::Host) continue;
        always_in_ram_[layout_.flat(flat).unit] += footprint(map.cells[flat][spec.plane]);
      }
    }
  }

  /// Pools are sized before units are placed, so at first they must serve every placement that may
  /// come up. If the result needs smaller pools, a second try gives the freed memory to the state.
  Attempt run() const {
    const PoolNeeds possible = possible_needs();
    Attempt attempt = with_pools_for(possible);
    if (!problem_.fits(attempt)) return attempt;
    if (const PoolNeeds actual = needs_of(attempt); actual != possible) {
      const Attempt leaner = with_pools_for(actual);
      if (problem_.fits(leaner) && needs_of(leaner, actual) == actual) attempt = leaner;
    }
    deepen_pools(problem_, attempt);
    return attempt;
  }

 private:
  Attempt with_pools_for(const PoolNeeds& needs) const {
    const std::vector<PoolSizes> choices = pool_choices(problem_, needs, recipe_);
    if (problem_.tuning.smallest_pools) return place(choices.back());
    Attempt attempt = place(choices.front());
    if (!problem_.fits(attempt)) {
      if (attempt = place(choices.back()); !problem_.fits(attempt)) return attempt;
      for (const PoolSizes& pools : choices) {
        if (attempt = place(pools); problem_.fits(attempt)) break;
      }
    }
    const std::optional<PoolSizes> wide = with_wider_tiles(problem_, attempt.pools);
    if (!wide || recipe_.tile_cuts > 0 || attempt.needed[Tier::Nvme] > 0) return attempt;
    const Attempt wider = place(*wide);
    return problem_.fits(wider) && wider.needed[Tier::Nvme] == 0 ? wider : attempt;
  }

  bool gathers_into_slots() const { return layout_.ranks() > 1 && !replicated_[Role::Weights]; }

  PoolNeeds needs_of(const Attempt& attempt, PoolNeeds at_least = {}) const {
    at_least.weight_slots = at_least.weight_slots || gathers_into_slots();
    for (const Flat& flat : layout_.flats()) {
      at_least.include({flat.dtype, flat.trainable, {}, problem_.config.moments},
                       attempt.placements[flat.unit]);
    }
    return at_least;
  }

  /// The tier that a role has in every unit, or none if `auto` may choose for each.
  std::optional<Tier> fixed_home(const RoleSpec& role) const {
    if (problem_.config.*role.home) return problem_.config.*role.home;
    const bool may_spill = recipe_.spill == Spill::Anything ||
                           (recipe_.spill == Spill::AllButWeights && role.role != Role::Weights);
    if (may_spill && !replicated_[role.role]) return std::nullopt;
    return Tier::Device;
  }

  /// Of the optimizer's state in that tier, the share that the device updates.
  int streamed_share(Tier home) const {
    if (home == Tier::Device) return kWhole;
    return home == Tier::Host ? recipe_.streamed_from_host : recipe_.streamed_from_nvme;
  }

  Placement placement_for(const ByRole<Tier>& homes, Side update_on, bool late) const {
    MomentsDue due = MomentsDue::WithWeights;
    if (late && homes[Role::Optimizer] != Tier::Device) {
      // Keep a copy of the gradient only on the drives. In any other tier it would displace state.
      const bool keeps = recipe_.keeps_gradients && homes[Role::Optimizer] == Tier::Nvme;
      due = keeps ? MomentsDue::BeforeNextStep : MomentsDue::BeforeNextGradient;
    }
    return {homes, beside(homes[Role::Gradients]), update_on, due,
            recipe_.reduces_early && replicated_[Role::Gradients]};
  }

  std::vector<ByRole<Tier>> possible_homes() const {
    std::vector<ByRole<Tier>> possible(1);
    for (const RoleSpec& role : kRoles) {
      const std::optional<Tier> fixed = fixed_home(role);
      for (ByRole<Tier> homes : std::exchange(possible, {})) {
        for (const Tier tier : kTiers) {
          homes[role.role] = tier;
          const bool exists = tier != Tier::Nvme || !problem_.config.nvme_dirs.empty();
          if (fixed ? tier == *fixed : exists) possible.push_back(homes);
        }
      }
    }
    return possible;
  }

  PoolNeeds possible_needs() const {
    PoolNeeds needs{.weight_slots = gathers_into_slots()};
    std::set<std::pair<DType, bool>> kinds;
    for (const Flat& flat : layout_.flats()) kinds.emplace(flat.dtype, flat.trainable);
    for (const ByRole<Tier>& homes : possible_homes()) {
      for (const Side side : {Side::Device, Side::Host}) {
        if (streamed_share(homes[Role::Optimizer]) == (side == Side::Device ? 0 : kWhole)) continue;
        for (const auto& [dtype, trainable] : kinds) {
          needs.include({dtype, trainable, {}, problem_.config.moments},
                        placement_for(homes, side, recipe_.late_moments > 0));
        }
      }
    }
    return needs;
  }

  std::uint64_t fixed_bytes(Tier tier) const {
    std::uint64_t bytes = 0;
    for (const RoleSpec& role : kRoles) {
      bytes += fixed_home(role) == tier ? sum_of(bytes_[role.role]) : 0;
    }
    return bytes;
  }

  /// What a unit's role takes of RAM for checksums while it lives on the drives.
  std::uint64_t checksum_bytes(std::size_t unit, Role role) const {
    const bool keeps_gradient = role == Role::Optimizer && recipe_.keeps_gradients;
    return nvme::CheckedStore::table_bytes(bytes_[role][unit] +
                                           (keeps_gradient ? bytes_[Role::Gradients][unit] : 0));
  }

  std::uint64_t checksum_bytes(const std::vector<ByRole<Tier>>& homes) const {
    std::uint64_t bytes = 0;
    for (std::size_t unit = 0; unit < homes.size(); ++unit) {
      for (const RoleSpec& role : kRoles) {
        bytes += homes[unit][role.role] == Tier::Nvme ? checksum_bytes(unit, role.role) : 0;
      }
    }
    return bytes > 0 ? bytes + nvme::kAlignment : 0;  // They take whole pages.
  }

  /// What the pools take of each tier. The attempt must have all of its state on the device.
  TierBytes pool_bytes(const Attempt& attempt) const {
    const MemoryMap map = problem_.map_of(attempt);
    TierBytes bytes = map.total_bytes;
    bytes[Tier::Device] += attempt.given_to_trainer - map.state_bytes_on(Tier::Device);
    return recipe_.unpinned.applied_to(bytes);
  }

  /// Activations get each tier before the state does, since they move in every micro-batch.
  void add_activations(Attempt& attempt, const std::vector<ByRole<Tier>>& slowest_homes) const {
    attempt.given_to_trainer = recipe_.kept.waiting_from_budget;
    if (recipe_.kept.bytes == 0) return;
    TierBytes used = pool_bytes(attempt);
    if (!problem_.config.nvme_dirs.empty()) {
      const std::uint64_t kept = recipe_.kept.pages * recipe_.kept.page_bytes;
      used[Tier::Host] += checksum_bytes(slowest_homes) +
                          round_up(nvme::CheckedStore::table_bytes(kept), nvme::kAlignment);
    }
    if (fixed_home(spec_of(Role::Optimizer)).value_or(Tier::Nvme) == Tier::Nvme) {
      used[Tier::Host] += sum_of(always_in_ram_);
    }
    TierBytes room = problem_.budget.bytes;
    for (const Tier tier : kTiers)
      room[tier] -= std::min(room[tier], used[tier] + fixed_bytes(tier));
    std::optional<Tier> home = problem_.config.activations;
    if (!home && recipe_.spill == Spill::Nothing && recipe_.kept.may_take_budget)
      home = Tier::Device;
    const PlacedActivations placed =
        place_activations(recipe_.kept, home, room, attempt.pools.fetch_buffers == 1);
    attempt.pools.activations = placed.pages;
    attempt.kept_on_device = placed.on_device;
    attempt.given_to_trainer += placed.from_budget;
  }

  /// Moves roles up from the slowest tier into `tier`, for as many units as it has room.
  void fill(Tier tier, const FillOrder& order, std::uint64_t used,
            std::vector<ByRole<Tier>>& homes) const {
    used += fixed_bytes(tier);
    // The part of a unit's optimizer state that is in this tier before the rest moves up.
    Sizes there(homes.size());
    for (std::size_t unit = 0; tier == Tier::Host && unit < homes.size(); ++unit) {
      if (homes[unit][Role::Optimizer] == Tier::Nvme) there[unit] = always_in_ram_[unit];
    }
    used += sum_of(there) + (tier == Tier::Host ? checksum_bytes(homes) : 0);
    for (int turn = 0; turn < std::ssize(kRoles); ++turn) {
      const auto moves = [&](std::size_t unit, const RoleSpec& role) {
        return order[role.role] == turn && !fixed_home(role) && homes[unit][role.role] > tier;
      };
      Sizes sizes(homes.size());
      for (std::size_t unit = 0; unit < homes.size(); ++unit) {
        for (const RoleSpec& role : kRoles) {
          if (!moves(unit, role)) continue;
          sizes[unit] += bytes_[role.role][unit] - (role.role == Role::Optimizer ? there[unit] : 0);
          if (tier == Tier::Host)
            sizes[unit] -= std::min(sizes[unit], checksum_bytes(unit, role.role));
        }
      }
      const std::uint64_t budget = problem_.budget.bytes[tier];
      const std::vector<bool> picked = pick(sizes, budget - std::min(budget, used), recipe_.front);
      for (std::size_t unit = 0; unit < homes.size(); ++unit) {
        if (!picked[unit]) continue;
        used += sizes[unit];
        for (const RoleSpec& role : kRoles) {
          if (moves(unit, role)) homes[unit][role.role] = tier;
        }
      }
    }
  }

  /// Picks a share of the optimizer's bytes that have their home in one of `tiers`.
  std::vector<bool> pick_share(const std::vector<ByRole<Tier>>& homes, const std::set<Tier>& tiers,
                               int share, int front) const {
    Sizes sizes = bytes_[Role::Optimizer];
    for (std::size_t unit = 0; unit < homes.size(); ++unit) {
      if (!tiers.contains(homes[unit][Role::Optimizer])) sizes[unit] = 0;
    }
    return pick(sizes, sum_of(sizes) * share / kWhole, front);
  }

  Attempt place(const PoolSizes& pools) const {
    ByRole<Tier> slowest;
    for (const RoleSpec& role : kRoles) {
      slowest[role.role] =
          fixed_home(role).value_or(problem_.config.nvme_dirs.empty() ? Tier::Host : Tier::Nvme);
    }
    Attempt attempt{
        recipe_.stage, {layout_.units(), placement_for({}, Side::Device, false)}, pools};
    attempt.unpinned = recipe_.unpinned;
    std::vector homes(layout_.units(), slowest);
    add_activations(attempt, homes);
    const TierBytes used = pool_bytes(attempt);
    fill(Tier::Device, recipe_.device_order, used[Tier::Device], homes);
    fill(Tier::Host, recipe_.host_order, used[Tier::Host], homes);

    ByTier<std::vector<bool>> streamed;
    for (const Tier tier : kTiers)
      streamed[tier] = pick_share(homes, {tier}, streamed_share(tier), 0);
    // The first units get their next gradients last, so their moments have the most time.
    const std::vector<bool> late =
        pick_share(homes, {Tier::Host, Tier::Nvme}, recipe_.late_moments, kWhole);
    for (std::size_t unit = 0; unit < homes.size(); ++unit) {
      const bool on_device = streamed[homes[unit][Role::Optimizer]][unit];
      attempt.placements[unit] =
          placement_for(homes[unit], on_device ? Side::Device : Side::Host, late[unit]);
    }
    attempt.needed = problem_.needs_of(attempt);
    return attempt;
  }

  const Problem& problem_;
  const Layout& layout_;
  const Recipe& recipe_;
  ByRole<bool> replicated_;
  ByRole<Sizes> bytes_;  // By unit.
  Sizes always_in_ram_;  // By unit: the optimizer's bytes that never go to the drives.
};

}  // namespace

Recipe plainest_recipe(const Config& config, int stage, Spill spill, const KeptActivations& kept) {
  const int streamed = config.update == UpdateOn::Device ? kWhole : 0;
  return {.stage = stage,
          .spill = spill,
          .streamed_from_host = streamed,
          .streamed_from_nvme = streamed,
          .late_moments = config.write_moments == WriteMoments::Backward ? kWhole : 0,
          .lockstep = config.lockstep.value_or(1),
          .kept = kept};
}

Attempt follow(const Problem& problem, const Recipe& recipe) {
  return Placer(problem, recipe).run();
}

}  // namespace overspill::detail
