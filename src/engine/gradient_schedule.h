#pragma once

#include "src/engine/update_schedule.h"

namespace overspill::detail {

/// Reduces, accumulates, measures and forgets gradients, a flat at a time.
///
/// A sharded plane holds the sum over the ranks. A replicated plane holds this rank's own sum,
/// until `settle` puts the ranks' sum in its shard. The mean is that sum times `scale`.
class GradientSchedule {
 public:
  GradientSchedule(Schedule& schedule, UpdateSchedule& updates);

  /// Slots take turns, so that one drains while the next is filled.
  std::size_t take_slot();
  void return_slot(std::size_t slot) { slot_taken_[slot] = false; }
  Array whole(std::size_t slot, std::size_t flat) const;

  /// Sums a slot over the ranks if the plane is sharded. Returns the part that belongs at home.
  Array reduce(std::size_t slot, std::size_t flat);

  /// Adds that part to the plane. `used` marks the members that it has a gradient for.
  void accumulate(std::size_t flat, const Array& addend, const std::vector<bool>& used);

  /// Whether `addend` is, to the bit, what `accumulate` would leave in the plane.
  bool is_whole_gradient(std::size_t flat, const Array& addend) const;

  /// Takes note of such a gradient, for an update that reads it from its slot.
  void pass_through(std::size_t flat, const Array& addend, const std::vector<bool>& used);

  bool unsettled(std::size_t flat) const;

  /// Sums a replicated plane over the ranks, through a slot. `used` is that of all ranks.
  void settle(std::size_t flat, std::size_t slot, const std::vector<bool>& used);

  /// Zeroes the gradients of some members. With `forget`, they then count as having none.
  void clear(std::size_t flat, const std::vector<bool>& members, bool forget);

  void multiply(double factor);

  const std::vector<bool>& used(std::size_t flat) const { return flats_[flat].used; }
  bool any_used(std::size_t flat) const;
  double scale(std::size_t flat) const;

 private:
  struct FlatState {
    std::vector<bool> used;
    bool stored = false;   ///< The plane's contents mean something.
    bool settled = false;  ///< Replicated planes only.
    double factor = 1;     ///< From clipping, and not yet applied to the plane.
  };

  void measure(std::size_t flat, std::uint64_t first, const Array& values);
  void total(std::size_t flat);
  void reopen(std::size_t flat);
  void zero_members(std::size_t flat, const std::vector<bool>& members);

  Schedule& schedule_;
  UpdateSchedule& updates_;
  const bool replicated_;
  Ring staging_;
  std::vector<FlatState> flats_;
  std::vector<bool> slot_taken_;
  std::size_t last_slot_ = 0;
};

bool any_of(const std::vector<bool>& flags);

}  // namespace overspill::detail
