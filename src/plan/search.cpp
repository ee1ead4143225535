#include "src/plan/search.h"

#include <map>

#include "src/plan/climb.h"
#include "src/plan/estimate.h"
#include "src/plan/replay.h"

namespace overspill::detail {
namespace {

/// A step that takes at most this many times the fastest one is good enough.
constexpr double kGoodEnough = 1.03;

/// A change is kept only if its replay is this many times as fast.
constexpr double kLeastGain = 1.003;

/// The search's own time is bounded by counts, never by a clock, so that its result is repeatable.
/// A round places at most this many units, summed over its recipes.
constexpr std::size_t kUnitsPlaced = 100'000;

/// A round of replays.
struct Round {
  std::uint64_t tiles_for_each_unit;
  std::size_t calls_replayed;  ///< Summed over its replays.
  std::size_t least_replays;
};

constexpr std::array kRounds{Round{3, 2500, 6}, Round{24, 500, 4}};

/// Replays that look for a plan with less traffic on the drives, and the least saving that counts.
constexpr std::size_t kThriftyReplays = 3;
constexpr double kLeastSaving = 0.01;

/// A replay merges a group's micro-batches into this many.
constexpr int kMembersReplayed = 2;

/// The recipes that are tried for a first look at a size of group, and how many times too slow the
/// best of them may be.
constexpr std::size_t kTriesOfAGlance = 40;
constexpr double kErrorOfAGlance = 1.15;

int groups_in(const Workload& workload, const Recipe& recipe) {
  return (workload.accumulate - 1) / recipe.lockstep + 1;
}

std::size_t most_tries(const Problem& problem) {
  return std::max<std::size_t>(40, kUnitsPlaced / problem.layout.units());
}

/// The choices that depend most on each other, in every combination.
std::vector<Recipe> seeds_of(const Problem& problem, const Workload& workload,
                             const Recipe& start) {
  const bool staging_counts =
      problem.map_of(follow(problem, start)).staging.bytes > problem.budget.bytes[Tier::Host] / 50;
  std::vector<Recipe> seeds;
  Recipe seed = start;
  if (start.spill != Spill::Nothing) seed.spill = Spill::Anything;
  seed.front = kWhole / 8;
  seed.keeps_gradients = groups_in(workload, start) > 1;
  for (const bool lean : {false, true}) {
    seed.slots_given_up = lean ? 2 : 0;
    seed.tile_cuts = lean && staging_counts ? 2 : 0;
    for (const FillOrder& order : kFillOrders) {
      seed.device_order = order;
      for (const int streamed : {0, kWhole}) {
        if (problem.config.update == UpdateOn::Auto) seed.streamed_from_host = streamed;
        seeds.push_back(seed);
      }
    }
  }
  return seeds;
}

/// Climbs from each seed by estimates alone. The best result comes first. A `glance` climbs only a
/// little, and only from the best seed.
std::vector<Trial> promising_recipes(const Problem& problem, const Outlook& outlook,
                                     const Recipe& start, bool glance = false) {
  const auto judge = [&](const Attempt& attempt, double) {
    // Between recipes whose busiest resource takes equally long, prefer the one with less work.
    const Estimate guess = estimate(problem, attempt, outlook);
    return guess.seconds + guess.work / 100;
  };
  std::vector<Attempt> seen;
  std::vector<Trial> found;
  const auto climb_from = [&](const std::vector<Recipe>& seeds) {
    // The best seeds go first, since a model of many units runs out of tries.
    std::vector<Trial> fresh;
    for (const Recipe& seed : seeds) {
      Attempt attempt = follow(problem, seed);
      const auto same = [&](const Attempt& other) { return other.same_as(attempt); };
      if (!problem.fits(attempt) || std::ranges::any_of(seen, same)) continue;
      fresh.push_back({seed, {}, judge(attempt, kNever)});
      seen.push_back(std::move(attempt));
    }
    std::ranges::stable_sort(fresh, {}, &Trial::seconds);
    std::size_t tries_left = glance ? kTriesOfAGlance : most_tries(problem);
    for (const Trial& seed : fresh) {
      Climb climb(problem, outlook.workload, judge, 1.0005, tries_left);
      climb.consider(seed.recipe);
      if (climb.best().seconds == kNever) continue;
      climb.vary_routes();
      climb.vary_routes();
      found.push_back(climb.best());
    }
    std::ranges::stable_sort(found, {}, &Trial::seconds);
  };
  climb_from(seeds_of(problem, outlook.workload, start));
  // The best order of filling RAM depends on the routes, and the best order for the device on that.
  for (const auto order : {&Recipe::host_order, &Recipe::device_order}) {
    if (glance || found.empty() || found.front().attempt.needed[Tier::Nvme] == 0) break;
    std::vector<Recipe> seeds;
    for (const Trial& trial : std::span(found).first(std::min<std::size_t>(2, found.size()))) {
      for (const FillOrder& choice : kFillOrders) seeds.emplace_back(trial.recipe).*order = choice;
    }
    climb_from(seeds);
  }
  // Recipes with the same estimate are much alike, so spend the replays on different ones.
  const auto alike = [](const Trial& a, const Trial& b) { return b.seconds < a.seconds * 1.0005; };
  found.erase(std::unique(found.begin(), found.end(), alike), found.end());
  return found;
}

double replayed_seconds(const Problem& problem, const Attempt& attempt, const Outlook& outlook,
                        const Round& round) {
  return Replay(problem, attempt, outlook, round.tiles_for_each_unit * problem.layout.units(),
                kMembersReplayed)
      .steady_step()
      .seconds;
}

/// Replays the first of the candidates, and climbs from the fastest. `start` is the last resort.
std::vector<Trial> run_round(const Problem& problem, const Outlook& outlook, const Round& round,
                             const std::vector<Trial>& candidates, const Recipe& start) {
  const std::size_t calls =
      outlook.workload.calls.size() * std::min(groups_in(outlook.workload, start), 3) *
      (1 + problem.layout.ranks() / 64);  // Each exchange has a message for every rank.
  std::size_t replays_left = std::max(round.least_replays, round.calls_replayed / calls);
  const double unbeatable = 1.01 * compute_seconds(outlook, problem.layout.ranks());
  const auto judge = [&](const Attempt& attempt, double to_beat) {
    // An estimate is mostly too low, and seldom more than a little too high.
    if (replays_left == 0 || to_beat < unbeatable ||
        estimate(problem, attempt, outlook).seconds > 1.02 * to_beat) {
      return kNever;
    }
    --replays_left;
    return replayed_seconds(problem, attempt, outlook, round);
  };
  std::size_t tries_left = most_tries(problem);
  Climb climb(problem, outlook.workload, judge, kLeastGain, tries_left);
  const std::size_t for_climbing = replays_left - std::max<std::size_t>(3, replays_left / 3);
  for (const Trial& trial : candidates) {
    if (replays_left > for_climbing) climb.consider(trial.recipe);
  }
  climb.consider(start);
  for (double before = kNever; replays_left > 0 && climb.best().seconds * 1.01 < before;) {
    before = climb.best().seconds;
    climb.vary_routes();
    climb.vary_memory();
  }
  return climb.ranking();
}

/// Adds the recipes that it has replayed to `replayed`.
Trial fastest_of_stage(const Problem& problem, const Outlook& outlook, const Recipe& start,
                       std::vector<Trial>& replayed) {
  std::vector<Trial> ranking = promising_recipes(problem, outlook, start);
  for (const Round& round : kRounds) {
    ranking = run_round(problem, outlook, round, ranking, start);
    replayed.insert(replayed.end(), ranking.begin(), ranking.end());
  }
  return ranking.front();
}

/// The recipe with the least traffic on the drives, of those that take at most `limit` seconds.
/// Traffic wears the drives out, and their rates are the least certain ones of a machine.
Recipe thriftiest(const Problem& problem, const Outlook& outlook, const Trial& chosen,
                  std::vector<Trial> others, double limit) {
  const double traffic = estimate(problem, chosen.attempt, outlook).drive_seconds;
  if (traffic == 0) return chosen.recipe;
  // A second pass reads the moments twice, and a kept gradient is written and read once more.
  Recipe plainer = chosen.recipe;
  plainer.keeps_gradients = false;
  others.push_back({plainer, follow(problem, plainer), 0});
  if (problem.config.write_moments == WriteMoments::Auto) {
    for (const int late : {0, chosen.recipe.late_moments / 2}) {
      plainer.late_moments = late;
      others.push_back({plainer, follow(problem, plainer), 0});
    }
  }
  std::multimap<double, const Trial*> by_traffic;
  for (const Trial& other : others) {
    if (!problem.fits(other.attempt) || other.seconds > kGoodEnough * limit ||
        problem.weight_leases(other.attempt) < problem.least_leases) {
      continue;
    }
    const Estimate guess = estimate(problem, other.attempt, outlook);
    const auto same = [&](const auto& entry) {
      return entry.second->attempt.same_as(other.attempt);
    };
    if (guess.drive_seconds < (1 - kLeastSaving) * traffic && guess.seconds <= limit &&
        std::ranges::none_of(by_traffic, same)) {
      by_traffic.emplace(guess.drive_seconds, &other);
    }
  }
  std::size_t replays = 0;
  for (const auto& [seconds, other] : by_traffic) {
    if (replays++ == kThriftyReplays) break;
    if (replayed_seconds(problem, other->attempt, outlook, kRounds.back()) <= limit) {
      return other->recipe;
    }
  }
  return chosen.recipe;
}

std::uint64_t offloaded_state(const Problem& problem, const Attempt& attempt) {
  const MemoryMap map = problem.map_of(attempt);
  return map.state_bytes_on(Tier::Host) + map.state_bytes_on(Tier::Nvme);
}

std::uint64_t offloaded_bytes(const Problem& problem, const Attempt& attempt) {
  const ActivationPages& pages = attempt.pools.activations;
  return offloaded_state(problem, attempt) +
         (pages.homes[Tier::Host] + pages.homes[Tier::Nvme]) * pages.page_bytes;
}

/// Adds the best recipe of each stage to `winners`.
void search_stages(const Problem& problem, const Outlook& outlook,
                   const std::vector<Recipe>& starts, std::vector<Trial>& winners,
                   std::vector<Trial>& replayed) {
  const double floor = compute_seconds(outlook, problem.layout.ranks());
  for (Recipe start : starts) {
    const Trial first = winners.emplace_back(fastest_of_stage(problem, outlook, start, replayed));
    if (start.spill != Spill::Nothing) continue;
    // Nothing else can be 3% faster than this, and nothing offloads less.
    if (first.seconds <= kGoodEnough * floor) break;
    // A job that only just fits has small pools, and may gain by moving some state out.
    start.spill = Spill::Anything;
    const Attempt spilt = follow(problem, start);
    if (problem.fits(spilt) && problem.weight_leases(spilt) >= problem.least_leases &&
        offloaded_bytes(problem, spilt) > offloaded_bytes(problem, first.attempt)) {
      winners.push_back(fastest_of_stage(problem, outlook, start, replayed));
    }
  }
}

/// The most promising recipe of any of the stages, with its estimate.
Trial glance_at(const Problem& problem, const Outlook& outlook, const std::vector<Recipe>& starts) {
  Trial best;
  for (const Recipe& start : starts) {
    std::vector<Trial> found = promising_recipes(problem, outlook, start, true);
    if (found.empty()) found.push_back({start, follow(problem, start), 0});
    Trial& trial = found.front();
    trial.seconds = estimate(problem, trial.attempt, outlook).seconds;
    if (trial.seconds < best.seconds) best = trial;
  }
  return best;
}

/// The starts of the size of group that replays fastest. The estimates do not do for this, since
/// the largest groups leave little room for pools.
const std::vector<Recipe>& best_group(const Problem& problem, const Outlook& outlook,
                                      const std::vector<std::vector<Recipe>>& in_lockstep) {
  const std::vector<Recipe>* best = &in_lockstep.front();
  if (in_lockstep.size() == 1) return *best;
  double to_beat = kNever;
  int losses = 0;
  for (const std::vector<Recipe>& starts : in_lockstep) {
    const Trial trial = glance_at(problem, outlook, starts);
    const double seconds = trial.seconds < to_beat
                               ? replayed_seconds(problem, trial.attempt, outlook, kRounds.front())
                               : kNever;
    if (seconds < to_beat) {
      best = &starts;
      to_beat = seconds;
    } else if (++losses == 2) {
      break;
    }
  }
  return *best;
}

}  // namespace

Recipe fastest_recipe(const Problem& problem, const Outlook& outlook,
                      const std::vector<Recipe>& starts,
                      const std::vector<std::vector<Recipe>>& in_lockstep) {
  if (problem.layout.ranks() == 1 && offloaded_state(problem, follow(problem, starts[0])) == 0) {
    return starts[0];
  }
  std::vector<Trial> winners;
  std::vector<Trial> replayed;
  const auto fastest = [&] { return std::ranges::min(winners, {}, &Trial::seconds).seconds; };
  // Search first where the answer probably is, since the other search may then be needless.
  const double floor = compute_seconds(outlook, problem.layout.ranks());
  const double guess = in_lockstep.empty() ? 0 : glance_at(problem, outlook, starts).seconds;
  const bool in_order_first = guess <= kGoodEnough * floor;
  if (in_order_first) search_stages(problem, outlook, starts, winners, replayed);
  if (!in_lockstep.empty() && (!in_order_first || fastest() > kGoodEnough * floor ||
                               winners.front().attempt.needed[Tier::Nvme] > 0)) {
    // The largest group has the least traffic, and needs more than a glance to find its best plan.
    const std::vector<Recipe>& largest = in_lockstep.front();
    const std::vector<Recipe>& best = best_group(problem, outlook, in_lockstep);
    search_stages(problem, outlook, largest, winners, replayed);
    if (&best != &largest) search_stages(problem, outlook, best, winners, replayed);
  }
  if (!in_order_first && guess <= kErrorOfAGlance * fastest()) {
    search_stages(problem, outlook, starts, winners, replayed);
  }

  const double limit = kGoodEnough * fastest();
  std::erase_if(winners, [&](const Trial& trial) { return trial.seconds > limit; });
  const Trial chosen = std::ranges::min(winners, {}, [&](const Trial& trial) {
    return std::pair(trial.recipe.lockstep, offloaded_bytes(problem, trial.attempt));
  });
  return thriftiest(problem, outlook, chosen, std::move(replayed), limit);
}

}  // namespace overspill::detail
