#pragma once

#include <deque>

#include "src/schedule/update_schedule.h"

namespace overspill::detail {

/// Schedules a step's updates before anything asks for them, so that the cores, links and drives
/// keep working while the trainer is in units that need none of them. Weights go in the order of
/// the forward pass. Then moments go in the order of backward, which brings the next gradients.
class UpdateQueue {
 public:
  UpdateQueue(const Layout& layout, const MemoryMap& map, UpdateSchedule& updates)
      : layout_(layout), map_(map), updates_(updates) {}

  /// After a step has recorded its updates. `forward` has the units that are expected, in order.
  void restart(const std::vector<std::size_t>& forward);

  /// Schedules up to two flats: enough to stay ahead of the trainer, and few enough to be quick.
  void advance();

  /// Backward has begun, so a unit that still waits for its fetch is not going to get one.
  void stop_waiting_for_fetches() { waits_for_fetches_ = false; }

 private:
  struct Entry {
    std::size_t flat;
    UpdateSchedule::Part part;
  };

  const Layout& layout_;
  const MemoryMap& map_;
  UpdateSchedule& updates_;
  std::deque<Entry> entries_;
  bool waits_for_fetches_ = true;
};

}  // namespace overspill::detail
