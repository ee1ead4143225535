#include "src/plan/explanations.h"

#include <fmt/core.h>

#include "overspill/size.h"

namespace overspill::detail {
namespace {

std::string largest_unit(const Problem& problem, const MemoryMap& map) {
  const auto end_in_slot = [](const Cells& cell) {
    return cell.in_weight_slot.region.offset + cell.in_weight_slot.region.bytes;
  };
  const auto cell = std::max_element(map.cells.begin(), map.cells.end(), [&](auto& a, auto& b) {
    return end_in_slot(a) < end_in_slot(b);
  });
  const Flat& flat = problem.layout.flat(static_cast<std::size_t>(cell - map.cells.begin()));
  return fmt::format("'{}' of {}", problem.layout.unit(flat.unit).name,
                     format_size(end_in_slot(*cell)));
}

std::string no_stage_helps(const Problem& problem, const MemoryMap& map) {
  const bool activations = problem.budget.activation_bytes > map.total_bytes[Tier::Device];
  const std::string smaller_units =
      fmt::format("the largest unit, {}, smaller", largest_unit(problem, map));
  return fmt::format(
      "No stage or offload will help, since {} must be on the device. {}",
      activations ? fmt::format("activations of {}", format_size(problem.budget.activation_bytes))
                  : "the units in use",
      activations ? "Use fewer or shorter sequences and accumulate more, or make " + smaller_units
                  : "Make " + smaller_units + ", or use a larger device");
}

std::string remedy(const Problem& problem, const Attempt& attempt, Tier tier,
                   std::uint64_t needed) {
  if (tier == Tier::Nvme) return "Free some space, or add drives to nvme_dirs";
  const MemoryMap map = problem.map_of(attempt);
  const bool holds_state = map.state_bytes_on(tier) > 0;
  const bool activations_decide = attempt.given_to_trainer >= problem.shortfall(attempt, tier);
  if (tier == Tier::Device && activations_decide && problem.config.activations) {
    return fmt::format("Activations take {} of it. Leave activations on auto, or use fewer tokens",
                       format_size(attempt.given_to_trainer));
  }
  if (tier == Tier::Device && !holds_state && problem.budget.machine_bound[tier]) {
    return no_stage_helps(problem, map);
  }
  std::string advice =
      fmt::format("Set {}_memory={}{}", name_of(tier), needed,
                  problem.budget.machine_bound[tier] ? " if that much can be freed" : "");
  if (tier == Tier::Host) {
    if (holds_state || map.activation_homes[tier].count > 0) {
      advice += ", or set nvme_dirs and leave the placement on auto";
    }
    if (map.state_bytes[Role::Optimizer][tier] > 0 && map.moments == MomentType::Float32) {
      advice += ". With moments=bf16 or int8 the optimizer needs less";
    }
  } else if (holds_state && (problem.config.stage || problem.config.weights ||
                             problem.config.gradients || problem.config.optimizer)) {
    advice += ", or leave the stage and the placement on auto";
  } else {
    advice += fmt::format(", or make the largest unit, {}, smaller", largest_unit(problem, map));
  }
  return advice;
}

}  // namespace

std::string explain_choice(const Problem& problem, const Attempt& attempt, const Plan& plan,
                           int lowest_stage) {
  std::string reason = "It is the lowest stage that fits beside the activations.";
  if (problem.config.stage) {
    reason = "The stage was set.";
  } else if (attempt.stage < lowest_stage) {
    reason = fmt::format("It is predicted to be faster than stage {}, or within 3% of it.",
                         lowest_stage);
  } else if (attempt.stage > lowest_stage) {
    reason = fmt::format("It is predicted to be faster than stage {}.", lowest_stage);
  } else if (const RoleSpec* role = problem.first_unsharded(attempt.stage - 1);
             role != nullptr && attempt.stage == role->first_sharding_stage) {
    reason = fmt::format("Only from this stage on can the {} leave the device.", role->name);
  } else if (attempt.stage == 3) {
    reason = "No lower stage fits beside the activations.";
  }
  for (const RoleSpec& role : kRoles) {
    const auto spilt =
        std::count_if(attempt.placements.begin(), attempt.placements.end(),
                      [&](auto& placement) { return placement.homes[role.role] != Tier::Device; });
    if (spilt == 0 || problem.config.*role.home) continue;
    reason += fmt::format(" The device has no room for the {} of {} of the {} units.", role.name,
                          spilt, problem.layout.units());
  }
  const std::uint64_t put_away =
      plan.kept_activation_bytes[Tier::Host] + plan.kept_activation_bytes[Tier::Nvme];
  if (put_away > 0 && !problem.config.activations) {
    reason += fmt::format(" The device has no room for {} of activations.", format_size(put_away));
  }
  if (plan.state_bytes(Tier::Host) + plan.state_bytes(Tier::Nvme) + put_away == 0) {
    reason += " Nothing is offloaded.";
  }
  const std::uint64_t away = plan.optimizer_bytes[Tier::Host] + plan.optimizer_bytes[Tier::Nvme];
  if (plan.device_updated_bytes + plan.late_moment_bytes > 0) {
    const auto percent = [&](std::uint64_t bytes) { return (100 * bytes + away / 2) / away; };
    reason += fmt::format(
        " Of the optimizer's state off the device, the device updates {}%, and {}% has its moments "
        "written in a second pass.",
        percent(plan.device_updated_bytes), percent(plan.late_moment_bytes));
  }
  return reason;
}

std::string explain_misfit(const Problem& problem, const Attempt& attempt) {
  std::string message = "The job does not fit.";
  for (const Tier tier : kTiers) {
    if (problem.shortfall(attempt, tier) == 0) continue;
    const std::uint64_t sharers = tier == Tier::Device ? 1 : problem.budget.ranks_on_machine;
    const std::uint64_t needed = attempt.needed[tier] * sharers;
    const std::uint64_t there = problem.budget.bytes[tier] * sharers;
    // Activations that are too large by themselves leave the budget at zero, not below.
    const std::uint64_t overrun = tier == Tier::Device ? problem.budget.activation_overrun : 0;
    message += fmt::format(
        " The {} tier needs {} ({} bytes) and has {} ({} bytes): it is short by {}. {}.",
        name_of(tier), format_size(needed), needed, format_size(there), there,
        format_size(needed - there + overrun), remedy(problem, attempt, tier, needed));
  }
  return message;
}

}  // namespace overspill::detail
