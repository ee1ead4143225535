#pragma once

#include "overspill/engine.h"
#include "src/engine/context.h"

namespace overspill::detail {

/// Clipping, steps at both timings, and the dropping of gradients.
class Steps {
 public:
  explicit Steps(Context& context);

  double clip(double max_norm, Stream stream);
  StepResult step(std::span<const Group> groups, Stream stream);
  void zero_grad(std::span<const TensorId> tensors, Reset reset);

  void begin(std::span<const Group> groups);
  StepResult finish(Stream stream);
  void abandon();

  /// Whether a step is running inside backward.
  bool in_backward() const { return running_.has_value(); }
  bool updated(std::size_t unit) const { return updated_[unit]; }

  /// Whether the running step consumes all of these gradients, so that none needs a home.
  bool consumes(std::size_t flat, const std::vector<bool>& used) const;

  /// Updates a unit now. `in_slot` has the gradients that did not go home, by flat.
  void update_in_backward(std::size_t unit, const std::map<std::size_t, Array>& in_slot);

  /// Call it with each submission: the first of a step is when the drives have time to spare.
  void note_submission();

  void require_ready(const char* call) const;
  void require_no_leases(const char* call) const;

  /// Forgets gradients and mishaps, for a state that is about to be loaded.
  void restart();
  void note_checkpoint() { unsaved_ = false; }
  bool has_unsaved_steps() const { return unsaved_; }

  void report(Stats& stats) const;

 private:
  struct Recipe {
    StepSettings settings;
    std::vector<TensorId> tensors;
    std::size_t fingerprint = 0;
  };

  using ShardSums = std::vector<std::vector<double>>;

  Recipe read_groups(std::span<const Group> groups) const;
  void settle_replicas(const std::string& label);
  ShardSums shard_sums(const std::string& label, Stream stream);
  std::vector<double> squared_norms(const ShardSums& sums) const;
  void correct_counts(std::size_t flat, const ShardSums& sums);
  void record(std::size_t flat, const Recipe& recipe);
  void clear(std::span<const TensorId> tensors, Reset reset);
  void conclude(const Recipe& recipe);

  Context& c_;
  std::optional<Recipe> running_;
  std::vector<bool> updated_;
  bool torn_ = false;
  bool submitted_ = false;
  bool unsaved_ = false;
  std::uint64_t drops_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t skipped_ = 0;
  std::uint64_t skipped_in_a_row_ = 0;
  std::uint64_t updates_in_backward_ = 0;
};

}  // namespace overspill::detail
