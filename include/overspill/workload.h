#pragma once

#include <cstdint>
#include <vector>

#include "overspill/model.h"

namespace overspill {

/// One use of a unit, in a forward pass and again, in reverse order, in backward.
struct UnitCall {
  std::size_t unit = 0;
  double forward_flops = 0;
  double backward_flops = 0;  ///< With any recomputation.
  bool backward_reads_weights = true;
  std::uint64_t kept_bytes = 0;  ///< The activations that forward keeps for backward.

  /// Traffic in the device's memory that no arithmetic hides: that of norms, activation functions
  /// and casts, and what small products move beyond a large one of as many operations.
  double forward_bytes = 0;
  double backward_bytes = 0;

  /// It is recomputed together with the call before it, as a part of a block that was split. So
  /// backward fetches each part twice: to recompute it, and then for its gradients.
  bool continues_block = false;
};

/// What each rank does in a step.
struct Workload {
  std::vector<UnitCall> calls;  ///< Of one micro-batch.
  int accumulate = 1;
  bool clips = true;              ///< Otherwise the update runs inside backward.
  bool copies_gradients = false;  ///< They are submitted from the trainer's memory, as PyTorch's.
  double seconds_per_fetch = 20e-6;  ///< Of the trainer's thread.

  /// What the trainer needs on the device besides `kept_bytes`, or zero if that is unknown.
  std::uint64_t working_bytes = 0;

  /// In lockstep: what each micro-batch that waits for its turn holds on the device besides
  /// `kept_bytes`, and the time of the trainer's thread for each turn.
  std::uint64_t waiting_bytes = 0;
  double seconds_per_turn = 0;

  /// Each unit once, as dense layers that are recomputed in backward.
  static Workload dense(const ModelSpec& model, std::uint64_t tokens);
};

}  // namespace overspill
