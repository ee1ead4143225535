#pragma once

#include "src/schedule/activation_schedule.h"
#include "src/schedule/fetch_order.h"
#include "src/schedule/gradient_schedule.h"
#include "src/schedule/update_queue.h"
#include "src/schedule/weight_schedule.h"

namespace overspill::detail {

/// The schedules of one rank, which `Passes`, `Steps` and `StateAccess` drive.
struct Schedules {
  Schedules(const Layout& layout, const MemoryMap& map, Runtime& runtime, Agreement& agreement);

  /// Waits for the region, and lets the calling thread read or write it.
  void on_host(const Access& access, const std::function<void(std::span<std::byte>)>& use);

  /// Starts to load the units that are expected next, while slots are free and `wanted` agrees. It
  /// issues no collective. Returns the first of them.
  std::optional<std::size_t> prefetch(const std::function<bool(std::size_t)>& wanted);

  const Layout& layout;
  const MemoryMap& map;
  Runtime& runtime;
  Agreement& agreement;

  Schedule schedule;
  UpdateSchedule updates;
  UpdateQueue update_queue;
  WeightSchedule weights;
  const std::unique_ptr<GradientSchedule> gradients;
  ActivationSchedule activations;
  FetchOrder order;
};

}  // namespace overspill::detail
