#include "src/plan/planner.h"

#include <fmt/core.h>

#include "overspill/error.h"
#include "src/plan/assumptions.h"
#include "src/plan/explanations.h"
#include "src/plan/search.h"

namespace overspill::detail {
namespace {

constexpr int kLastStage = 3;

void require_sharding(const Problem& problem, int stage) {
  const RoleSpec* role = problem.first_unsharded(stage);
  if (role == nullptr || problem.layout.ranks() == 1) return;
  throw ConfigError(fmt::format(
      "Stage {} keeps the {} whole on each of the {} ranks, and only shards can leave the "
      "device. Use stage={} or stage=auto.",
      stage, role->name, problem.layout.ranks(), role->first_sharding_stage));
}

/// For each stage that the settings allow, the plainest recipe that fits. If there is none, this
/// has the attempt that came nearest.
struct Starts {
  std::vector<Recipe> recipes;
  Attempt nearest;
};

Starts starts_with(const Problem& problem, int lockstep, const KeptActivations& kept,
                   const Unpinned& unpinned = {}) {
  const std::optional<int>& fixed = problem.config.stage;
  if (fixed) require_sharding(problem, *fixed);
  const bool alone = problem.layout.ranks() == 1;
  std::vector<Recipe> starts;
  std::vector<Attempt> misfits;
  for (int stage = fixed.value_or(0); stage <= fixed.value_or(kLastStage); ++stage) {
    if (!fixed && problem.first_unsharded(stage) != nullptr) continue;
    misfits.clear();
    for (const Spill spill : {Spill::Nothing, Spill::AllButWeights, Spill::Anything}) {
      // On one rank all stages are the same, and a plan that spills is called stage 3.
      if (alone && !fixed && stage < kLastStage && spill != Spill::Nothing) break;
      Recipe recipe = plainest_recipe(problem.config, stage, spill, kept);
      recipe.lockstep = lockstep;
      recipe.unpinned = unpinned;
      if (!problem.fits(misfits.emplace_back(follow(problem, recipe)))) continue;
      starts.push_back(recipe);
      break;
    }
    if (alone && !starts.empty()) break;
  }
  if (!starts.empty()) return {starts};
  // The device's shortfall is the one that no other tier can make up for.
  return {{},
          *std::min_element(misfits.rbegin(), misfits.rend(), [&](const auto& a, const auto& b) {
            return problem.shortfall(a, Tier::Device) < problem.shortfall(b, Tier::Device);
          })};
}

/// With the `lockstep` that is set, or else with one micro-batch after another.
Starts feasible_starts(const Problem& problem, const Workload& workload) {
  const offload::Budget& budget = problem.budget;
  const int lockstep = problem.config.lockstep.value_or(1);
  KeptActivations kept(workload, budget, lockstep);
  Starts starts = starts_with(problem, lockstep, kept);
  // Try again without the activations' excess. A job is not refused for a size that is only a
  // hint, or for an estimate where the user has set the trainer's part of the device.
  const bool certain = kept.may_take_budget && workload.working_bytes > 0;
  if (starts.recipes.empty() && !problem.config.activations && !certain &&
      kept.excess + kept.waiting_from_budget > 0) {
    kept.excess = kept.waiting_from_budget = 0;
    starts = starts_with(problem, lockstep, kept);
  }
  if (!starts.recipes.empty()) return starts;

  const std::uint64_t short_by = problem.shortfall(starts.nearest, Tier::Device);
  const std::uint64_t tables = short_by + budget.activation_overrun;
  if (short_by == 0 || tables > budget.page_table_bytes) return starts;
  const std::uint64_t pinned =
      (budget.page_table_bytes - tables) * offload::kPinnedBytesPerTableByte;
  const std::uint64_t ram = budget.bytes[Tier::Host];
  Starts with_less_ram =
      starts_with(problem, lockstep, kept, {ram - std::min(ram, pinned), short_by});
  return with_less_ram.recipes.empty() ? starts : with_less_ram;
}

/// The starts for each size of group that `lockstep=auto` tries: the two largest that fit and
/// divide the step evenly, and from there on about half as large each time.
std::vector<std::vector<Recipe>> starts_in_lockstep(const Problem& problem,
                                                    const Workload& workload) {
  std::vector<std::vector<Recipe>> found;
  const auto in = [&](int parts) { return (workload.accumulate + parts - 1) / parts; };
  int most = problem.config.lockstep ? 1 : most_in_lockstep(problem.config, workload);
  while (most > 1) {
    const int size = in(in(most));
    const KeptActivations kept(workload, problem.budget, size);
    Starts starts = kept.waiting_fits ? starts_with(problem, size, kept) : Starts{};
    if (!starts.recipes.empty()) found.push_back(std::move(starts.recipes));
    most = found.size() < 2 ? size - 1 : (size + 1) / 2;
  }
  return found;
}

/// Whether the job would fit with these settings. Drives that it lacks are taken to be large.
bool fits_with(const Problem& problem, const Workload& workload, const Config& config) {
  offload::Budget budget = problem.budget;
  if (config.nvme_dirs.size() > problem.config.nvme_dirs.size()) {
    budget.bytes[Tier::Nvme] = std::uint64_t{1} << 56;
  }
  return has_plan({problem.layout, config, budget, problem.rank, problem.tuning}, workload);
}

/// Only a trainer that gives hints agrees to hold fewer leases: see `Plan::weight_leases`. Without
/// hints, the search keeps as many as the plainest recipe has.
Recipe search(Problem problem, const Outlook& outlook, std::vector<Recipe> starts,
              const Recipe& plainest) {
  const auto leases_of = [&](const Recipe& recipe) {
    return problem.weight_leases(follow(problem, recipe));
  };
  if (!problem.has_hints()) {
    problem.least_leases = std::min(leases_of(plainest), problem.layout.units());
    std::erase_if(starts,
                  [&](const Recipe& start) { return leases_of(start) < problem.least_leases; });
  }
  return fastest_recipe(problem, outlook, starts, starts_in_lockstep(problem, outlook.workload));
}

Plan summarise(const Problem& problem, const Attempt& attempt, const MemoryMap& map) {
  Plan plan{.stage = attempt.stage, .ranks = problem.layout.ranks()};
  for (const Flat& flat : problem.layout.flats()) {
    for (const Member& member : flat.members) {
      plan.parameters += member.extent.count;
      plan.trainable_parameters += flat.trainable ? member.extent.count : 0;
    }
  }
  for (const RoleSpec& role : kRoles) plan.*role.bytes = map.state_bytes[role.role];
  plan.total_bytes = map.total_bytes;
  plan.budget_bytes = problem.budget.bytes;
  plan.budget_bytes[Tier::Device] += attempt.unpinned.device_bytes - attempt.given_to_trainer;
  plan.budget_bytes[Tier::Host] -= attempt.unpinned.host_bytes;
  plan.activation_bytes = problem.budget.activation_bytes + attempt.given_to_trainer;
  for (const Tier tier : kTiers) {
    plan.kept_activation_bytes[tier] = map.activation_homes[tier].whole.bytes;
  }
  plan.kept_activation_bytes[Tier::Device] = attempt.kept_on_device;
  plan.activation_page_bytes = attempt.pools.activations.page_bytes;
  plan.lockstep = attempt.pools.lockstep;
  plan.weight_leases = problem.weight_leases(attempt);
  for (std::size_t flat = 0; flat < map.cells.size(); ++flat) {
    const Cells& cell = map.cells[flat];
    const Placement& placement = attempt.placements[problem.layout.flat(flat).unit];
    if (placement.homes[Role::Optimizer] == Tier::Device) continue;
    const std::uint64_t bytes = footprint(cell, Role::Optimizer);
    if (cell.update_on == Side::Device) plan.device_updated_bytes += bytes;
    if (cell.moments_due != MomentsDue::WithWeights) plan.late_moment_bytes += bytes;
  }
  return plan;
}

}  // namespace

bool has_plan(const Problem& problem, const Workload& workload) {
  return !feasible_starts(problem, workload).recipes.empty();
}

Planned make_plan(const Problem& problem, const Outlook& outlook, const ShareRecipe& share) {
  const Starts feasible = feasible_starts(problem, outlook.workload);
  const std::vector<Recipe>& starts = feasible.recipes;
  if (starts.empty()) {
    throw CapacityError(explain_misfit(problem, feasible.nearest, [&](const Config& config) {
      return fits_with(problem, outlook.workload, config);
    }));
  }
  const auto resident = std::ranges::find(starts, Spill::Nothing, &Recipe::spill);
  const Recipe plainest = resident == starts.end() ? starts.back() : *resident;
  const auto choose = [&] { return search(problem, outlook, starts, plainest); };
  const Attempt attempt = follow(problem, share ? share(choose) : choose());
  const MemoryMap map = problem.map_of(attempt);
  Plan plan = summarise(problem, attempt, map);
  plan.reason = explain_choice(problem, attempt, plan, plainest.stage);
  return {plan, map, attempt};
}

}  // namespace overspill::detail
