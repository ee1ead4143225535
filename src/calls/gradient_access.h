#pragma once

#include "src/calls/state_access.h"
#include "src/calls/steps.h"

namespace overspill::detail {

/// Shows the trainer its gradients between backward and step. Only `write` changes one.
class GradientAccess {
 public:
  GradientAccess(Schedules& schedules, Steps& steps, StateAccess& state)
      : s_(schedules), steps_(steps), state_(state) {}

  void read(TensorId id, DType dtype, std::span<std::byte> out, std::uint64_t first, Stream stream);

  /// By unit and tensor.
  std::vector<std::vector<double>> norms(Stream stream);

  double norm(std::span<const TensorId> tensors, Stream stream);
  void write(TensorId id, std::span<const float> values, Stream stream);

 private:
  /// What the ranks hold between them.
  struct Census {
    std::vector<std::vector<bool>> used;  ///< By flat and member.
    bool fresh = false;                   ///< There are gradients, and no step has taken any.
  };

  Census meet(const std::string& label, Stream stream);

  /// Adds the squares in this rank's shard to each member's sum.
  void add_squares(std::size_t flat, const Array& shard, double scale, std::span<double> sums);

  Schedules& s_;
  Steps& steps_;
  StateAccess& state_;
};

}  // namespace overspill::detail
