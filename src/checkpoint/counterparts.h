#pragma once

#include "src/checkpoint/stored_state.h"

namespace overspill::detail {

/// Where a checkpoint has one of the model's tensors.
struct Counterpart {
  const SavedTensor* saved = nullptr;
  Extent extent;  ///< In `saved`.

  std::span<const SavedRun> runs() const { return saved->runs_in(extent); }
  bool has_moments() const;

  /// The largest step count of its runs, and whether the runs' counts differ.
  std::uint64_t step() const;
  bool has_several_steps() const;

  /// Whether its blocks of int8 moments are also those of its runs.
  bool shares_blocks() const;
};

/// By flat and member. Throws CheckpointError unless the checkpoint has just the model's tensors.
std::vector<std::vector<Counterpart>> counterparts(const Layout& layout, const StoredState& stored);

}  // namespace overspill::detail
