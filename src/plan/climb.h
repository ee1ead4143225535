#pragma once

#include <functional>
#include <limits>

#include "src/plan/placer.h"

namespace overspill::detail {

inline constexpr double kNever = std::numeric_limits<double>::infinity();

/// The fill orders to try. Each gives the positions of weights, gradients and optimizer state.
inline constexpr std::array<FillOrder, 8> kFillOrders{{{{0, 1, 2}},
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
  double seconds = kNever;
};

/// Improves a recipe one choice at a time. It changes nothing that a setting fixes.
class Climb {
 public:
  /// Gives an attempt's seconds, or `kNever` if it is not worth trying against `to_beat`.
  using Judge = std::function<double(const Attempt&, double to_beat)>;

  /// A change must be `least_gain` times as fast, so that the earlier recipe wins a tie. Each
  /// recipe takes one of `tries_left`, which several climbs may share.
  Climb(const Problem& problem, const Workload& workload, Judge judge, double least_gain,
        std::size_t& tries_left);

  void consider(const Recipe& recipe);

  /// Where and when the work runs.
  void vary_routes();

  /// What the memory is used for.
  void vary_memory();

  const Trial& best() const { return best_; }

  /// The best trial, and then the others that were judged, fastest first.
  std::vector<Trial> ranking() const;

 private:
  template <typename T, typename Values = std::initializer_list<T>>
  void vary(T Recipe::*choice, const Values& values);
  void tune(int Recipe::*share, int finest);

  const Problem& problem_;
  const Workload& workload_;
  Judge judge_;
  double least_gain_;
  std::size_t& tries_left_;
  std::vector<Recipe> tried_;
  std::vector<Trial> trials_;
  Trial best_;
};

}  // namespace overspill::detail
