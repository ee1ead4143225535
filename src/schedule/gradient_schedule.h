#pragma once

#include <deque>
#include <set>

#include "src/comm/agreement.h"
#include "src/schedule/update_schedule.h"

namespace overspill::detail {

/// This rank's new gradient for a unit.
struct Submitted {
  std::size_t unit = 0;
  std::size_t slot = 0;
  std::map<std::size_t, Array> packed;  ///< By flat, where `place_for_new` said.
  std::vector<bool> used;               ///< By tensor of the unit.
  bool last = false;                    ///< The unit is to be updated now, if every rank says so.
};

/// By flat: final gradients that the update reads from their slot, so that they are never stored.
using InSlot = std::map<std::size_t, Array>;

/// Accumulates, measures and forgets gradients, a flat at a time. Its two subclasses differ in when
/// they sum over the ranks. Either way the mean gradient is the stored sum times `scale`.
class GradientSchedule {
 public:
  /// Whether the running step updates all of the marked members of a flat.
  using Consumes = std::function<bool(std::size_t flat, const std::vector<bool>& used)>;

  GradientSchedule(Schedule& schedule, UpdateSchedule& updates, Agreement& agreement);
  virtual ~GradientSchedule() = default;

  /// Slots take turns, so that one drains while the next is filled.
  std::size_t take_slot();

  /// A slot that has nothing to drain is the next to be taken.
  void return_slot(std::size_t slot, bool drains);
  Array whole(std::size_t slot, std::size_t flat) const;

  /// Returns where the trainer writes a flat's next gradient. That is the slot, or the gradient
  /// plane itself if the slot's contents would only be copied there.
  Array place_for_new(std::size_t slot, std::size_t flat);

  /// Adds a new gradient. Returns a value if the unit's gradient is now final on every rank.
  virtual std::optional<InSlot> submit(const Submitted& gradient, const Consumes& consumes) = 0;

  /// Takes part in a reduction that other ranks asked for. See Note [Ranks that diverge].
  virtual void serve(std::size_t unit, const Requests& all) = 0;

  /// Waits until every rank has ended its backward pass. Each shard then gets the sum over the
  /// ranks, and each flat's `total` gets its squared norm.
  virtual void complete(const std::string& label) = 0;

  /// Gets this rank's shard of a sum over the ranks, and the factor that makes it their mean.
  using SumUse = std::function<void(const Array& shard, double scale)>;

  /// Shows a flat's gradient as it is now, and changes nothing. All ranks call it, for a flat that
  /// any of them has used.
  virtual void show(std::size_t flat, const SumUse& use) = 0;

  /// Returns where on the host the sums of squares will be, one for each block. `first` is where
  /// the values begin in the shard. Once `total` has added them up, their places are free.
  Region measure(std::size_t flat, std::uint64_t first, const Array& values);

  /// The trainer has taken a step.
  virtual void stepped() {}

  /// For a replay that leaves out micro-batches: the unit has had that many more submissions.
  virtual void count_left_out(std::size_t /*unit*/, std::uint64_t /*submissions*/) {}

  /// Whether a rank that drops its gradients also drops a part of the other ranks' gradients.
  virtual bool holds_other_ranks_gradients() const = 0;

  /// Zeroes the gradients of some members. With `forget`, they then count as having none.
  void clear(std::size_t flat, const std::vector<bool>& members, bool forget);

  /// Gives those of the members that have no gradient one of zeros. Only for a flat whose sum over
  /// the ranks is complete.
  void add_zeros(std::size_t flat, const std::vector<bool>& members);

  void multiply(double factor);

  /// The same with a factor for each member of a flat.
  void multiply(std::size_t flat, const std::vector<double>& factors);

  /// The trainer has written to the flat's complete sum, so `measure_edited` must renew its total.
  void note_edit(std::size_t flat) { edited_.insert(flat); }
  void measure_edited();

  const std::vector<bool>& used(std::size_t flat) const { return flats_[flat].used; }
  bool any_used(std::size_t flat) const;
  double scale(std::size_t flat) const;

 protected:
  struct FlatState {
    std::vector<bool> used;
    bool stored = false;   ///< The plane's contents mean something.
    bool reduced = false;  ///< This rank's shard of a replicated plane has the sum over ranks.
    bool early = false;    ///< That reduction can still be taken back.
    double factor = 1;     ///< From clipping, and not yet applied to the plane.
  };

  /// Whether to take the norm of each tile while it is at hand.
  enum class Norm : std::uint8_t { Now, Later };

  virtual void scale_members(std::size_t flat, const std::vector<double>& factors) = 0;

  /// Whether `FlatState::factor` applies to the plane as it is.
  virtual bool takes_factor(std::size_t flat) const = 0;

  /// `used` marks the members that the addend has a gradient for.
  void add_to_plane(std::size_t flat, const Array& addend, const std::vector<bool>& used,
                    Norm norm);

  /// `start` is where the plane begins in its flat. A factor of zero clears even a NaN.
  void scale_in_plane(std::size_t flat, const std::vector<double>& factors, std::uint64_t start,
                      Norm norm);

  void total(std::size_t flat);

  /// Picks a flat's flags from those of all tensors of its unit.
  std::vector<bool> members_of(std::size_t flat, const std::vector<bool>& by_tensor) const;

  Schedule& schedule_;
  UpdateSchedule& updates_;
  Agreement& agreement_;
  std::vector<FlatState> flats_;

 private:
  std::deque<std::size_t> free_slots_;
  std::set<std::size_t> edited_;
};

/// Holds a gradient slot while operations on it are being scheduled.
class GradientSlot {
 public:
  explicit GradientSlot(GradientSchedule& gradients, bool drains = true)
      : gradients_(gradients), index_(gradients.take_slot()), drains_(drains) {}
  GradientSlot(const GradientSlot&) = delete;
  GradientSlot& operator=(const GradientSlot&) = delete;
  ~GradientSlot() { gradients_.return_slot(index_, drains_); }

  std::size_t index() const { return index_; }

 private:
  GradientSchedule& gradients_;
  std::size_t index_;
  bool drains_;
};

/// For stages 2 and 3, and for a single rank.
std::unique_ptr<GradientSchedule> make_sharded_gradients(Schedule& schedule,
                                                         UpdateSchedule& updates,
                                                         Agreement& agreement);

/// For stages 0 and 1.
std::unique_ptr<GradientSchedule> make_replicated_gradients(Schedule& schedule,
                                                            UpdateSchedule& updates,
                                                            Agreement& agreement);

bool any_of(const std::vector<bool>& flags);

}  // namespace overspill::detail
