#pragma once

#include "src/calls/steps.h"

namespace overspill::detail {

/// The trainer's calls in forward and backward: lends weights, takes gradients, and issues the
/// collectives for both.
class Passes {
 public:
  struct Fetched {
    WeightSchedule::Pin pin;
    OpId visit = 0;
  };

  Passes(Schedules& schedules, Steps& steps, std::size_t most_leases);

  Fetched fetch(std::size_t unit, Stream stream);
  std::vector<DeviceTensor> tensors(const Fetched& fetched) const;
  void give_back(const Fetched& fetched);

  /// Opens the one gradient slot that the trainer may write at a time. With `copies`, the trainer
  /// writes nothing, and gives `submit` its sources next.
  void open_gradients(std::size_t unit, Stream stream, bool copies = false);
  std::vector<DeviceTensor> gradient_tensors() const;
  void drop_gradients();

  /// Closes that slot. A tensor is `used` if it was written in place or has a source to copy.
  void submit(const std::vector<bool>& used, std::span<const void* const> sources,
              Submission submission);

  /// These do nothing unless a sum is held. See `Submission::Hold`.
  void submit_held(Submission submission = Submission::MoreMayFollow);
  void drop_held() { held_.reset(); }
  bool holds_gradient_of(TensorId id) const;

  void end_forward(Stream stream);
  void end_backward(Stream stream);
  void require_no_open_gradients() const;
  void require_no_held_sum() const;

 private:
  struct Open {
    Open(GradientSchedule& gradients, std::size_t unit, bool beside_sum)
        : slot(gradients, !beside_sum), unit(unit), beside_sum(beside_sum) {}

    GradientSlot slot;
    std::size_t unit;
    bool beside_sum;  ///< It is a lease whose contents are then added to the sum in another slot.
    Stream stream;
    std::map<std::size_t, Array> places;  ///< By flat.
    std::vector<bool> used;               ///< By tensor. It is empty before the first submission.
    OpId visit = 0;
  };

  void gather(std::size_t unit);
  void serve(const Request& chosen, const Requests& all);
  bool needs_slot_beside_sum(std::size_t unit) const;
  std::unique_ptr<Open> take_sum(std::size_t unit);
  std::unique_ptr<Open> take_slot_beside_sum(std::size_t unit);
  void visit(Open& open, Stream stream);
  std::vector<DeviceTensor> tensors(const Open& open) const;
  void pack(Open& sum, const std::vector<bool>& used, const std::vector<DeviceTensor>& sources);
  void describe(std::size_t flat, const Array& whole, std::vector<DeviceTensor>& tensors) const;
  void require_not_updated(std::size_t unit, const char* what) const;

  Schedules& s_;
  Steps& steps_;
  std::size_t most_leases_;
  std::unique_ptr<Open> open_;
  std::unique_ptr<Open> held_;  // The sum over a group's micro-batches so far.
};

}  // namespace overspill::detail
