#pragma once

#include <map>

#include "src/schedule/schedule.h"

namespace overspill::detail {

/// One step's settings, by flat and member. A tensor that is in no group has none.
using StepSettings = std::vector<std::vector<std::optional<kernels::AdamSettings>>>;

/// Where an update takes its inputs and leaves its results, other than their homes.
struct UpdateRoute {
  std::optional<Array> gradient;     ///< The shard, still in its slot.
  std::optional<Array> weight_from;  ///< A current copy of the shard, which saves a read.
  std::optional<Array> weight_to;    ///< A second place for the new weights.
  bool only_if_finite = false;
};

/// The one update path. `record` fixes what an update will do, and `run` schedules it, either at
/// once or when the unit is next needed.
class UpdateSchedule {
 public:
  explicit UpdateSchedule(Schedule& schedule);

  /// Counts the step for the flat's tensors that are `used` and in a group. False if none is.
  bool record(std::size_t flat, const StepSettings& settings, const std::vector<bool>& used,
              double gradient_scale);

  /// The members that the last `record` counted.
  const std::vector<std::size_t>& last_counted(std::size_t flat) const {
    return flats_[flat].counted;
  }

  /// Takes back such a count, since the update was not applied.
  void uncount(Position at) { --flats_[at.flat].steps[at.member]; }

  /// For planes that are about to be loaded. A pending update is dropped.
  void restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments);

  bool pending(std::size_t flat) const { return flats_[flat].pending.has_value(); }

  /// Does nothing if no update is pending.
  void run(std::size_t flat, const UpdateRoute& route = {});
  void run_all();

  /// Reads the optimizer state of the first units into spare memory, while the drives are idle.
  void read_ahead();
  void forget_read_ahead() { read_ahead_.clear(); }

  /// Until the first update, the optimizer's planes are zero by definition and hold nothing.
  bool has_moments(std::size_t flat) const { return flats_[flat].has_moments; }
  std::uint64_t step_count(Position at) const { return flats_[at.flat].steps[at.member]; }

 private:
  struct FlatState {
    std::vector<std::uint64_t> steps;
    std::vector<std::size_t> counted;
    std::optional<std::vector<kernels::AdamSegment>> pending;  ///< From the start of the shard.
    bool has_moments = false;
  };

  void run_tile(std::size_t flat, const Extent& tile, std::vector<kernels::AdamSegment> segments,
                const UpdateRoute& route);
  Workspace bring_operand(std::size_t flat, const PlaneSpec& spec, const Extent& tile,
                          const UpdateRoute& route);

  Schedule& schedule_;
  std::vector<FlatState> flats_;
  std::map<std::uint64_t, Array> read_ahead_;  ///< By offset on NVMe.
};

}  // namespace overspill::detail
