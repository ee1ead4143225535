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

  /// Opens the one gradient slot that the trainer may write at a time.
  void open_gradients(std::size_t unit, Stream stream);
  std::vector<DeviceTensor> gradient_tensors() const;
  void drop_gradients();

  /// Closes that slot. A tensor is `used` if it was written in place or has a source to copy.
  void submit(const std::vector<bool>& used, std::span<const void* const> sources,
              Submission submission);

  void end_forward(Stream stream);
  void end_backward(Stream stream);
  void require_no_open_gradients() const;

 private:
  struct Open {
    Open(GradientSchedule& gradients, std::size_t unit, Stream stream)
        : slot(gradients), unit(unit), stream(stream) {}

    GradientSlot slot;
    std::size_t unit;
    Stream stream;
    std::map<std::size_t, Array> places;  ///< By flat.
    OpId visit = 0;
  };

  void gather(std::size_t unit);
  void serve(const Request& chosen, const Requests& all);
  void pack(const Open& open, const std::vector<bool>& used, std::span<const void* const> sources);
  void describe(std::size_t flat, const Array& whole, std::vector<DeviceTensor>& tensors) const;
  void require_not_updated(std::size_t unit, const char* what) const;

  Schedules& s_;
  Steps& steps_;
  std::size_t most_leases_;
  std::unique_ptr<Open> open_;
};

}  // namespace overspill::detail
