#pragma once

// A made-up training job. Its gradients depend on every weight of the forward and the backward
// pass, so a stale or half-written weight changes the outcome.

#include "tests/cpp/support/rig.h"

namespace overspill::test {

/// One micro-batch on one rank.
struct Sample {
  int step = 0;
  int micro_batch = 0;
  int rank = 0;
};

/// Four units with sizes that divide nothing, one of them smaller than the number of ranks.
ModelSpec toy_model(DType dtype);

struct Job {
  ModelSpec model = toy_model(DType::Float32);
  Config config;
  int ranks = 1;
  int steps = 3;
  int micro_batches = 1;
  double max_norm = 0;  ///< Zero means no clipping.
  bool in_backward = false;

  std::function<std::vector<std::size_t>(Sample)> path;  ///< The default is each unit once.
  std::function<bool(Sample, TensorId)> unused;
  std::function<bool(Sample, TensorId)> infinite;

  Kind kind = Kind::Cpu;
  unsigned seed = 0;
  detail::Backends backends{.tuning = {.tile_elements = 16384}};
  bool on_own_thread = false;  ///< Compute there, as PyTorch does on a CPU, and not on a stream.

  std::filesystem::path load_from;  ///< In place of the first weights.
  int first_step = 0;
  std::filesystem::path save_to;

  /// Called on every rank before each pass of a group, with its first micro-batch.
  std::function<void(Engine&, Sample)> before_forward;
  std::function<void(Engine&, Sample)> before_backward;

  /// Called on every rank after each backward pass, and after clipping.
  std::function<void(Engine&, Stream)> with_gradients;

  /// Puts a mistake into the device's orders.
  std::function<std::shared_ptr<offload::Device>(std::shared_ptr<offload::Device>)> wrap_device;

  std::vector<std::size_t> path_of(Sample sample) const;

  /// Two groups, with a rate that changes at each step.
  std::vector<Group> groups(int step) const;
};

/// Tensors are end to end, in the model's order.
struct Outcome {
  std::vector<float> weights;
  std::vector<float> exp_avg;
  std::vector<float> exp_avg_sq;
  std::vector<std::uint64_t> step_counts;
  std::vector<double> norms;
  std::vector<float> gradients;  ///< The reference's, at each moment of `Job::with_gradients`.

  Plan plan;
  std::vector<Stats> stats;  ///< After each step, and after the end.
};

float initial_weight(TensorId id, std::uint64_t index);

/// Takes a signal through one tensor.
float forward(float signal, std::span<const float> weights, Sample sample);

std::vector<float> backward(float signal, std::span<const float> weights, Sample sample,
                            TensorId id, const Job& job);

/// Runs one rank.
Outcome train(const Job& job, const World& world);

/// Runs all ranks, with scratch space, checks that they agree, and returns rank 0's outcome.
Outcome train(Job job);

/// The same job in plain loops, with AdamW in float64.
Outcome reference(const Job& job);

testing::AssertionResult same_bits(const Outcome& a, const Outcome& b);

/// Compares norms, moments and weights, each by its relative L2 error.
testing::AssertionResult matches(const Outcome& outcome, const Outcome& expected,
                                 double tolerance = 1e-4);

}  // namespace overspill::test
