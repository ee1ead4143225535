#include "src/plan/search.h"

#include <limits>

#include "src/plan/replay.h"

namespace overspill::detail {
namespace {

/// A step that takes at most this many times the fastest one is good enough.
constexpr double kGoodEnough = 1.03;

/// A change must gain this much, so that the plainer recipe wins a tie.
constexpr double kLeastGain = 1.003;

constexpr std::uint64_t kRoughTilesForEachUnit = 3;
constexpr std::uint64_t kFineTiles = 2500;
constexpr std::size_t kFinalists = 3;
constexpr int kMostRounds = 3;

/// The turns of weights, gradients and optimizer.
constexpr std::array<FillOrder, 8> kFillOrders{{{{0, 1, 2}},
                                                {{0, 0, 0}},
                                                {{1, 2, 0}},
                                                {{0, 2, 1}},
                                                {{1, 0, 2}},
                                                {{2, 0, 1}},
                                                {{2, 1, 0}},
                                                {{0, 1, 0}}}};

struct Trial {
  Recipe recipe;
  Attempt attempt;
  double seconds = std::numeric_limits<double>::infinity();
};

/// Searches the recipes of one stage. It tries the choices that depend on each other in every
/// combination, and then improves the best of those one choice at a time.
class StageSearch {
 public:
  StageSearch(const Problem& problem, const Outlook& outlook)
      : problem_(problem),
        outlook_(outlook),
        floor_(compute_seconds(outlook, problem.layout.ranks())),
        chooses_side_(problem.config.update == UpdateOn::Auto),
        chooses_time_(problem.config.write_moments == WriteMoments::Auto &&
                      outlook.workload.clips) {}

  /// The time of the result is from a fine replay.
  Trial run(const Recipe& start) {
    consider(start);
    combine(start);
    for (int round = 0; round < kMostRounds; ++round) {
      const double before = best_.seconds;
      improve();
      if (best_.seconds * 1.01 > before) break;
    }
    return judge_finalists();
  }

 private:
  void consider(const Recipe& recipe) {
    if (best_.seconds < 1.01 * floor_) return;
    Attempt attempt = follow(problem_, recipe);
    const auto same = [&](const Trial& trial) { return trial.attempt.same_as(attempt); };
    if (!problem_.fits(attempt) || std::ranges::any_of(trials_, same)) return;
    const double seconds = replay(attempt, kRoughTilesForEachUnit * problem_.layout.units());
    trials_.push_back({recipe, std::move(attempt), seconds});
    if (seconds * kLeastGain < best_.seconds) best_ = trials_.back();
  }

  double replay(const Attempt& attempt, std::uint64_t most_tiles) const {
    return Replay(problem_, attempt, outlook_, most_tiles).steady_step().seconds;
  }

  void combine(const Recipe& start) {
    Recipe recipe = start;
    recipe.spill = Spill::Anything;
    recipe.front = kWhole / 8;
    recipe.keeps_gradients = outlook_.workload.accumulate > 1;
    for (const FillOrder& order : kFillOrders) {
      recipe.device_order = order;
      for (const int streamed : {0, kWhole}) {
        if (chooses_side_) recipe.streamed_from_host = streamed;
        for (const int late : {0, kWhole}) {
          if (chooses_time_) recipe.late_moments = late;
          consider(recipe);
        }
      }
    }
  }

  template <typename T, typename Values = std::initializer_list<T>>
  void vary(T Recipe::*choice, const Values& values) {
    for (const T& value : values) {
      Recipe recipe = best_.recipe;
      recipe.*choice = value;
      consider(recipe);
    }
  }

  /// Moves a share up or down, by steps that halve.
  void tune(int Recipe::*share, int finest) {
    for (int step = kWhole; step >= finest; step /= 2) {
      const int now = best_.recipe.*share;
      vary(share, {std::max(0, now - step), std::min(kWhole, now + step)});
    }
  }

  void improve() {
    vary(&Recipe::reduces_early, {true});
    vary(&Recipe::host_order, kFillOrders);
    if (outlook_.workload.accumulate > 1) vary(&Recipe::keeps_gradients, {true, false});
    if (chooses_time_) tune(&Recipe::late_moments, 1);
    if (chooses_side_) tune(&Recipe::streamed_from_host, 2);
    if (chooses_side_) tune(&Recipe::streamed_from_nvme, 8);
    vary(&Recipe::front, {0, kWhole / 8, kWhole / 2, kWhole});
    vary(&Recipe::slots_given_up, {0, 1, 2, 3});
    vary(&Recipe::spill, {Spill::AllButWeights, Spill::Anything});
    vary(&Recipe::device_order, kFillOrders);
  }

  Trial judge_finalists() {
    std::ranges::stable_sort(trials_, {}, &Trial::seconds);
    std::erase_if(trials_,
                  [&](const Trial& trial) { return trial.attempt.same_as(best_.attempt); });
    trials_.resize(std::min(trials_.size(), kFinalists - 1));
    best_.seconds = replay(best_.attempt, kFineTiles);
    for (Trial& trial : trials_) {
      trial.seconds = replay(trial.attempt, kFineTiles);
      if (trial.seconds * kLeastGain < best_.seconds) best_ = trial;
    }
    return best_;
  }

  const Problem& problem_;
  const Outlook& outlook_;
  double floor_;
  bool chooses_side_;
  bool chooses_time_;
  std::vector<Trial> trials_;
  Trial best_;
};

std::uint64_t offloaded_bytes(const Problem& problem, const Attempt& attempt) {
  const MemoryMap map = problem.map_of(attempt);
  return map.state_bytes_on(Tier::Host) + map.state_bytes_on(Tier::Nvme);
}

}  // namespace

Recipe fastest_recipe(const Problem& problem, const Outlook& outlook,
                      const std::vector<Recipe>& starts) {
  const double floor = compute_seconds(outlook, problem.layout.ranks());
  std::vector<Trial> winners;
  for (const Recipe& start : starts) {
    const Trial& winner = winners.emplace_back(StageSearch(problem, outlook).run(start));
    // No higher stage can be preferred to this one, or be 3% faster.
    if (winner.seconds <= kGoodEnough * floor && offloaded_bytes(problem, winner.attempt) == 0)
      break;
  }
  const double fastest = std::ranges::min(winners, {}, &Trial::seconds).seconds;
  std::erase_if(winners, [&](const Trial& trial) { return trial.seconds > kGoodEnough * fastest; });
  return std::ranges::min(
             winners, {},
             [&](const Trial& trial) { return offloaded_bytes(problem, trial.attempt); })
      .recipe;
}

}  // namespace overspill::detail
