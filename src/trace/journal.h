#pragma once

#include "src/graph/meter.h"

namespace overspill::detail {

/// Tracks the activity that a report covers: the steps, without saves, loads or the first step.
class Journal {
 public:
  /// Excludes the activity between `before` and `after`, such as a save or a load.
  void leave_out(const Activity& before, const Activity& after) {
    corrections_.add(after, -1).add(before, 1);
  }

  void note_forced_wait(double seconds) {
    corrections_.forced_seconds += seconds;
    forced_ = true;
  }

  void note_step(Activity now) {
    ++corrections_.steps;
    corrections_.forced_steps += std::exchange(forced_, false) ? 1 : 0;
    last_ = now.add(corrections_, 1);
    if (corrections_.steps == 1) first_ = last_;
  }

  Activity window() const { return Activity(last_).add(first_, last_.steps > 1 ? -1 : 0); }

 private:
  Activity corrections_;
  Activity first_;
  Activity last_;
  bool forced_ = false;
};

}  // namespace overspill::detail
