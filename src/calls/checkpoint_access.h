#pragma once

#include "src/calls/passes.h"
#include "src/calls/state_access.h"
#include "src/state/live_state.h"

namespace overspill::detail {

/// Shows the schedules' state to a save or a load.
class CheckpointAccess final : public LiveState {
 public:
  CheckpointAccess(Schedules& schedules, Passes& passes, Steps& steps, StateAccess& state)
      : s_(schedules), passes_(passes), steps_(steps), state_(state) {}

  const Layout& layout() const override { return s_.layout; }
  int rank() const override { return s_.map.rank; }
  MomentType moments() const override { return s_.map.moments; }
  Extent shard(std::size_t flat) const override { return s_.map.cells[flat].shard; }
  std::vector<std::string> meet(const char* label, const std::string& payload) override;

  void prepare_to_save() override;
  void finish_updates() override;
  bool has_moments(std::size_t flat) const override { return s_.updates.has_moments(flat); }
  std::uint64_t step_count(Position at) const override { return s_.updates.step_count(at); }
  MissedSteps& missed_steps(std::size_t flat) override { return s_.updates.missed_steps(flat); }
  void scan(std::span<const Scan> parts) override;

  void require_loadable() const override;
  bool has_weights() const override { return state_.has_weights(); }
  void begin_load() override;
  void restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments) override;
  void overwrite(const FlatPlane& at, const TileUse& fill) override;
  void flush() override { s_.runtime.drain(); }
  void end_load() override { state_.set_has_weights(true); }

 private:
  Schedules& s_;
  Passes& passes_;
  Steps& steps_;
  StateAccess& state_;
};

}  // namespace overspill::detail
