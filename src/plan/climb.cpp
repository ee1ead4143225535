#include "src/plan/climb.h"

namespace overspill::detail {

Climb::Climb(const Problem& problem, const Workload& workload, Judge judge, double least_gain,
             std::size_t& tries_left)
    : problem_(problem),
      workload_(workload),
      judge_(std::move(judge)),
      least_gain_(least_gain),
      tries_left_(tries_left) {}

void Climb::consider(const Recipe& recipe) {
  if (tries_left_ == 0 || std::ranges::count(tried_, recipe) > 0) return;
  --tries_left_;
  tried_.push_back(recipe);
  Attempt attempt = follow(problem_, recipe);
  const auto same = [&](const Trial& trial) { return trial.attempt.same_as(attempt); };
  if (!problem_.fits(attempt) || problem_.weight_leases(attempt) < problem_.least_leases ||
      std::ranges::any_of(trials_, same)) {
    return;
  }
  const double seconds = judge_(attempt, best_.seconds);
  trials_.push_back({recipe, std::move(attempt), seconds});
  if (seconds * least_gain_ < best_.seconds) best_ = trials_.back();
}

template <typename T, typename Values>
void Climb::vary(T Recipe::*choice, const Values& values) {
  for (const T& value : values) {
    Recipe recipe = best_.recipe;
    recipe.*choice = value;
    consider(recipe);
  }
}

/// Moves a share up or down, by steps that halve.
void Climb::tune(int Recipe::*share, int finest) {
  for (int step = kWhole; step >= finest; step /= 2) {
    const int now = best_.recipe.*share;
    vary(share, {std::max(0, now - step), std::min(kWhole, now + step)});
  }
}

void Climb::vary_routes() {
  const bool drives = best_.attempt.needed[Tier::Nvme] > 0;
  // Early reduction makes `submit` wait for other ranks. A trainer that sets stage 0 or 1 and gives
  // no hints may rely on it not waiting.
  if (problem_.has_hints() || !problem_.config.stage) vary(&Recipe::reduces_early, {true});
  if (problem_.config.write_moments == WriteMoments::Auto && workload_.clips) {
    tune(&Recipe::late_moments, 1);
  }
  if (drives && workload_.accumulate > 1) vary(&Recipe::keeps_gradients, {true, false});
  if (problem_.config.update != UpdateOn::Auto) return;
  tune(&Recipe::streamed_from_host, 2);
  if (drives) tune(&Recipe::streamed_from_nvme, kWhole / 2);
}

void Climb::vary_memory() {
  vary(&Recipe::slots_given_up, {0, 1, 2, 3});
  vary(&Recipe::tile_cuts, {0, 1, 2, 3});
  vary(&Recipe::front, {0, kWhole / 8, kWhole / 2, kWhole});
  if (best_.recipe.spill == Spill::Nothing) return;
  vary(&Recipe::spill, {Spill::AllButWeights, Spill::Anything});
  vary(&Recipe::device_order, kFillOrders);
  if (best_.attempt.needed[Tier::Nvme] > 0) vary(&Recipe::host_order, kFillOrders);
}

std::vector<Trial> Climb::ranking() const {
  std::vector<Trial> ranked = trials_;
  std::erase_if(ranked, [](const Trial& trial) { return trial.seconds == kNever; });
  std::ranges::stable_sort(ranked, {}, [&](const Trial& trial) {
    return trial.recipe == best_.recipe ? 0 : trial.seconds;
  });
  return ranked;
}

}  // namespace overspill::detail
