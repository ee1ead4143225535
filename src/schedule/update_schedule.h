#pragma once

#include <map>
#include <utility>

#include "src/schedule/schedule.h"
#include "src/schedule/weight_edit.h"
#include "src/state/missed_steps.h"

namespace overspill::detail {

/// One step's settings, by flat and member. A tensor that is in no group has none.
using StepSettings = std::vector<std::vector<std::optional<kernels::AdamSettings>>>;

/// Where an update takes its inputs and leaves its results, other than their homes.
struct UpdateRoute {
  std::optional<Array> gradient;     ///< The shard, in its slot or where it was kept.
  std::optional<Array> weight_from;  ///< A current copy of the shard, which saves a read.
  std::optional<Array> weight_to;    ///< A second place for the new weights.

  /// Skips the update if this shard's own norm is not finite. Waiting for the norms of the other
  /// ranks would stall every unit.
  bool only_if_finite = false;
};

/// The one update path. `record` fixes what an update will do. Each of the `run` functions then
/// schedules as much of it as its caller depends on, if that has not been scheduled yet.
///
/// Note [Weights first]
/// After a step that clips, no update can start before the end of backward, and the next forward
/// pass waits for it. But forward needs only the new weights. So an update may take two passes
/// that do the same arithmetic on the same inputs. The first writes the weights. The second writes
/// the moments, when the links and drives have nothing more urgent to do. It must read the
/// gradient before the next one overwrites it, or else read a copy that was kept.
class UpdateSchedule {
 public:
  explicit UpdateSchedule(Schedule& schedule);

  /// Counts the step for the flat's tensors that are `used` and in a group. False if the
  /// kernels are to update none.
  bool record(std::size_t flat, const StepSettings& settings, const std::vector<bool>& used,
              double gradient_scale);

  /// Returns the members whose step the last `record` counted, and clears that list.
  std::vector<std::size_t> take_counted(std::size_t flat) {
    return std::exchange(flats_[flat].counted, {});
  }

  /// Takes back such a count, since the update was not applied.
  void uncount(Position at) { --flats_[at.flat].steps[at.member]; }

  /// Sets the step counts of a flat whose planes are about to be loaded, and drops its pending
  /// update.
  void restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments);

  /// The parts of an update that may be left to schedule, in their order.
  enum class Part : std::uint8_t { Weights, UseOfGradient, Moments, None };

  Part next_part(std::size_t flat) const { return flats_[flat].next; }

  /// Call it before the weights are read.
  void run_weights(std::size_t flat, const UpdateRoute& route = {});

  /// Call it before the gradient is overwritten.
  void run_use_of_gradient(std::size_t flat);

  /// Call it before any other plane is read or written.
  void run(std::size_t flat);
  void run_all();

  /// Writes weights and moments together. Inside backward, a second pass would gain nothing.
  void run_in_one_pass(std::size_t flat, const UpdateRoute& route);

  /// Before the trainer's own reads or writes of optimizer state: finishes the flat's update, and
  /// gives its planes their zeros if it has had none.
  void open_state(std::size_t flat);

  /// Reads the optimizer state of the first units into spare memory, while the drives are idle.
  void read_ahead();
  void forget_read_ahead() { read_ahead_.clear(); }

  /// Until the first update, the optimizer's planes are zero by definition and hold nothing.
  bool has_moments(std::size_t flat) const { return flats_[flat].has_moments; }
  std::uint64_t step_count(Position at) const { return flats_[at.flat].steps[at.member]; }
  MissedSteps& missed_steps(std::size_t flat) { return flats_[flat].missed; }
  void set_step_count(Position at, std::uint64_t steps) {
    flats_[at.flat].steps[at.member] = steps;
    flats_[at.flat].missed.forget(at.member);
  }

  /// By member. `restore` forgets them.
  std::map<std::size_t, WeightEdit>& edits(std::size_t flat) { return flats_[flat].edits; }

 private:
  struct FlatState {
    std::vector<std::uint64_t> steps;
    MissedSteps missed;
    std::vector<std::size_t> counted;
    std::vector<kernels::AdamSegment> segments;  ///< From the start of the shard.
    kernels::FormSpec needs{2, true};            ///< What those segments need between them.
    bool has_own_steps = false;  ///< The trainer updates some members, and prefetches for that.
    Part next = Part::None;
    bool has_moments = false;
    std::map<std::size_t, WeightEdit> edits;
  };

  /// One walk over a flat's tiles.
  struct Sweep {
    std::size_t flat;
    kernels::AdamPass pass;
    UpdateRoute route;
    Urgency urgency;
  };

  void sweep(std::size_t flat, kernels::AdamPass pass, const UpdateRoute& route);
  void run_tile(const Sweep& sweep, const Extent& tile);
  Workspace bring_operand(const Sweep& sweep, const PlaneSpec& spec, const Extent& tile);

  Schedule& schedule_;
  std::vector<FlatState> flats_;
  std::map<std::uint64_t, Array> read_ahead_;  ///< By offset on NVMe.
};

}  // namespace overspill::detail
