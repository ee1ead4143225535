#include "src/plan/explanations.h"

#include <fmt/format.h>

#include <cctype>
#include <utility>

#include "overspill/size.h"

namespace overspill::detail {
namespace {

/// Empty if a smaller unit could not make up for `short_by`.
std::string smaller_unit(const Problem& problem, const MemoryMap& map, std::uint64_t short_by) {
  const auto end_in_slot = [](const Cells& cell) {
    return cell.in_weight_slot.region.offset + cell.in_weight_slot.region.bytes;
  };
  const auto cell = std::max_element(map.cells.begin(), map.cells.end(), [&](auto& a, auto& b) {
    return end_in_slot(a) < end_in_slot(b);
  });
  const Flat& flat = problem.layout.flat(static_cast<std::size_t>(cell - map.cells.begin()));
  if (map.weight_slots.whole.bytes + map.gradient_slots.whole.bytes <= short_by) return "";
  return fmt::format("make the largest unit, '{}' of {}, smaller",
                     problem.layout.unit(flat.unit).name, format_size(end_in_slot(*cell)));
}

/// Joins the remedies that are not empty into a sentence.
std::string one_of(std::vector<std::string> remedies) {
  std::erase(remedies, "");
  std::string text = fmt::format("{}.", fmt::join(remedies, ", or "));
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text;
}

/// How a tier gets `needed` bytes, or comes to need fewer.
std::string remedy(const Problem& problem, const Attempt& attempt, Tier tier, std::uint64_t needed,
                   std::uint64_t short_by) {
  const offload::Budget& budget = problem.budget;
  if (tier == Tier::Nvme) return "Free some space, or add drives to nvme_dirs.";
  const std::string setting = fmt::format("set {}_memory={}", name_of(tier), needed);
  const bool is_there = attempt.needed[tier] <= budget.most[tier];
  if (tier == Tier::Host) {
    return one_of({is_there ? setting
                            : fmt::format("use a machine with more than {} of RAM free",
                                          format_size(needed))});
  }
  const MemoryMap map = problem.map_of(attempt);
  const std::string unit = smaller_unit(problem, map, short_by);
  if (!budget.machine_bound[tier])
    return one_of({is_there ? setting : "use a larger device", unit});
  // The trainer's part is only a guess where neither a setting nor the workload gives it.
  const bool guessed = budget.trainer_may_grow &&
                       !(problem.config.workload && problem.config.workload->working_bytes > 0);
  const std::uint64_t activations = budget.activation_bytes + attempt.given_to_trainer;
  const bool fewer_tokens_help = !problem.config.device_memory && activations > short_by;
  std::string tokens = "use fewer or shorter sequences";
  if (problem.config.activation_memory) tokens += " and lower activation_memory";
  if (guessed)
    tokens = fmt::format(
        "set activation_memory to {} or less if the trainer needs no more",
        format_size(budget.activation_bytes - std::min(budget.activation_bytes, short_by)));
  std::string advice = one_of({fewer_tokens_help ? tokens : "", unit, "use a larger device"});
  if (map.state_bytes_on(tier) > 0 || attempt.given_to_trainer >= short_by) return advice;
  return fmt::format("No stage or offload will help, since {} must be on the device. {}",
                     activations > map.total_bytes[tier]
                         ? fmt::format("activations of {}", format_size(activations))
                         : "the units in use",
                     advice);
}

/// A change of the settings, and how to ask for it. It returns whether it has changed anything.
struct Change {
  const char* advice;
  bool (*make)(Config&);
};

bool placed_automatically(Config& config) {
  const bool fixed = config.stage || config.weights || config.gradients || config.optimizer;
  config.stage.reset();
  config.weights = config.gradients = config.optimizer = std::nullopt;
  return fixed;
}

/// The ones that change results come last.
constexpr std::array kChanges{
    Change{"leave lockstep on auto",
           [](Config& config) { return std::exchange(config.lockstep, 1).value_or(1) > 1; }},
    Change{"leave activations on auto",
           [](Config& config) { return std::exchange(config.activations, {}).has_value(); }},
    Change{"leave the stage and the placement on auto", placed_automatically},
    Change{"set nvme_dirs",
           [](Config& config) {
             if (!config.nvme_dirs.empty()) return false;
             config.nvme_dirs.emplace_back("a drive");
             return true;
           }},
    Change{"set moments=bf16",
           [](Config& config) {
             if (config.moments != MomentType::Float32 || config.algorithm != Algorithm::AdamW)
               return false;
             config.moments = MomentType::BFloat16;
             return true;
           }},
    Change{"set moments=int8", [](Config& config) {
             return config.algorithm == Algorithm::AdamW &&
                    std::exchange(config.moments, MomentType::Int8) != MomentType::Int8;
           }}};

/// The changes that make the job fit by themselves, or else the first few that do so together.
std::string settings_that_fit(const Config& config, const FitsWith& fits) {
  std::vector<std::string> advice;
  for (const Change& change : kChanges) {
    Config changed = config;
    if (change.make(changed) && fits(changed)) advice.emplace_back(change.advice);
  }
  if (!advice.empty()) return fmt::format(" It fits if you {}.", fmt::join(advice, ", or "));
  Config changed = config;
  for (const Change& change : kChanges) {
    const bool replaces_bf16 = changed.moments != config.moments;
    if (!change.make(changed)) continue;
    if (replaces_bf16) advice.pop_back();
    advice.emplace_back(change.advice);
    if (fits(changed)) return fmt::format(" It fits if you {}.", fmt::join(advice, " and "));
  }
  return "";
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
  if (plan.lockstep > 1) {
    reason += fmt::format(" Up to {} micro-batches share each fetch.", plan.lockstep);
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

std::string explain_misfit(const Problem& problem, const Attempt& attempt, const FitsWith& fits) {
  std::string message = "The job does not fit.";
  for (const Tier tier : kTiers) {
    if (problem.shortfall(attempt, tier) == 0) continue;
    const std::uint64_t sharers = tier == Tier::Device ? 1 : problem.budget.ranks_on_machine;
    const std::uint64_t needed = attempt.needed[tier] * sharers;
    const std::uint64_t there = problem.budget.bytes[tier] * sharers;
    // Activations that are too large by themselves leave the budget at zero, not below.
    const std::uint64_t overrun = tier == Tier::Device ? problem.budget.activation_overrun : 0;
    const std::uint64_t short_by = needed - there + overrun;
    message +=
        fmt::format(" The {} tier needs {} ({} bytes) and has {} ({} bytes): it is short by {}. {}",
                    name_of(tier), format_size(needed), needed, format_size(there), there,
                    format_size(short_by), remedy(problem, attempt, tier, needed, short_by));
  }
  return message + settings_that_fit(problem.config, fits);
}

}  // namespace overspill::detail
