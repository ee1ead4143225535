#pragma once

#include "overspill/engine.h"
#include "src/schedule/schedules.h"

namespace overspill::detail {

/// Clips gradients, takes steps after backward or inside it, and drops gradients.
class Steps {
 public:
  explicit Steps(Schedules& schedules);

  double clip(double max_norm, Stream stream);
  StepResult step(std::span<const Group> groups, Stream stream);
  void scale(std::span<const TensorId> tensors, std::span<const double> factors);

  /// [all ranks] Completes the sums over the ranks, and returns each flat's squared norm.
  std::vector<double> squares_by_flat(const std::string& label, Stream stream);

  /// [all ranks] Also tells each rank which tensors have a gradient on any of them.
  void meet_after_backward();
  bool has_gradient(Position at) const;

  void zero_grad(std::span<const TensorId> tensors, Reset reset);

  void begin(std::span<const Group> groups);
  StepResult finish(Stream stream);
  void abandon();

  /// Whether a step is running inside backward.
  bool in_backward() const { return phase_ == Phase::InBackward; }
  bool updated(std::size_t unit) const { return updated_[unit]; }

  /// Whether the step inside backward consumes all of these gradients, so that none need be stored.
  bool consumes(std::size_t flat, const std::vector<bool>& used) const;

  void update_in_backward(std::size_t unit, const InSlot& in_slot);

  /// A step's first submission starts to read optimizer state ahead, since the drives then have
  /// time to spare.
  void note_submission();

  /// Whether this rank has had a submission since the last step.
  bool accumulating() const { return phase_ == Phase::Accumulating; }

  /// A count of `zero_grad` calls, which ranks compare before a step. If only some ranks had
  /// dropped their gradients, the step would mix shards of different ones. It is zero where a rank
  /// holds only its own gradients.
  std::size_t drop_history() const;

  /// Whether the tensor's `grad` would not be `None` in PyTorch, where a step leaves it in place.
  bool gradient_is_defined(Position at) const;

  /// [all ranks] Corrects the step counts that an abandoned step left in doubt.
  void settle_counts();

  void require_ready(const char* call) const;
  void require_no_leases(const char* call) const;

  /// Forgets the gradients, before a checkpoint is loaded.
  void restart();

  void report(Stats& stats) const;

 private:
  enum class Phase : std::uint8_t {
    BetweenSteps,
    Accumulating,  ///< Gradients have come since the last step.
    InBackward,    ///< From `begin` to `finish` or `abandon`.
  };

  /// What PyTorch would still have of a gradient that a step has consumed.
  enum class Leftover : std::uint8_t {
    None,
    Consumed,
    Zeros,  ///< `Reset::Zero` came after the step, so the tensor takes part in the next one.
  };

  /// Updates inside backward that may have been skipped, since their shards were not finite.
  struct Unconfirmed {
    std::vector<bool> units;
    std::string totals;  ///< This rank's, as those updates saw them.
  };

  /// A step's groups, checked and sorted by flat.
  struct StepSpec {
    StepSettings settings;
    std::vector<TensorId> tensors;
    std::size_t fingerprint = 0;
  };

  using ShardSums = std::vector<std::vector<double>>;

  StepSpec read_groups(std::span<const Group> groups) const;
  ShardSums shard_sums(const std::string& label, Stream stream);
  std::vector<double> squared_norms(const ShardSums& sums) const;
  std::string own_totals();
  ShardSums share_totals(const std::string& label, const std::string& mine);
  void correct_counts(const std::vector<bool>& units, const ShardSums& sums);
  void add_zero_gradients(std::size_t flat, const StepSpec& spec);
  void record(std::size_t flat, const StepSpec& spec);
  void clear(std::span<const TensorId> tensors, Reset reset);
  void consume(const StepSpec& spec);
  void conclude(const StepSpec& spec);

  Schedules& s_;
  Phase phase_ = Phase::BetweenSteps;
  StepSpec running_;                               // Of the step inside backward.
  std::vector<bool> updated_;                      // By unit, in that step.
  std::vector<std::vector<Leftover>> leftovers_;   // By flat and member.
  std::vector<std::vector<bool>> used_elsewhere_;  // The same, where gradients are replicated.
  std::optional<Unconfirmed> unconfirmed_;
  std::size_t scalings_ = 0;  // A hash of the factors so far, which must be alike on all ranks.
  std::uint64_t drops_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t skipped_ = 0;
  std::uint64_t skipped_in_a_row_ = 0;
  std::uint64_t updates_in_backward_ = 0;
};

}  // namespace overspill::detail
