#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "overspill/error.h"

namespace overspill::offload {

/// What `overspill::interrupt` does. The shared library exports nothing of this layer.
void count_interrupt() noexcept;

/// Marks a call of the trainer on this thread. Its waits heed only interrupts that come after this.
class InterruptibleCall {
 public:
  InterruptibleCall();
  InterruptibleCall(const InterruptibleCall&) = delete;
  InterruptibleCall& operator=(const InterruptibleCall&) = delete;
  ~InterruptibleCall();

 private:
  std::optional<std::uint64_t> outer_;
};

/// Tells one wait when to give up. It is made on the thread that waits, and any thread may poll it.
///
/// Note [Interrupted waits]
/// A call that gives up halfway ends the job, and the trainer may want to save after Ctrl-C. So a
/// wait goes on for as long as something moves, and gives up only once it has stood still for a few
/// seconds since `interrupt`.
class InterruptWatch {
 public:
  static constexpr std::chrono::milliseconds kPollInterval{100};
  static constexpr std::chrono::seconds kPatience{3};

  InterruptWatch();

  bool interrupted() const;

  /// Call it every `kPollInterval`. `progress` is any count that grows while things move.
  bool gives_up(std::uint64_t progress = 0);

 private:
  std::uint64_t interrupts_before_;
  std::uint64_t progress_ = 0;
  std::optional<std::chrono::steady_clock::time_point> still_since_;
};

InterruptedError interrupted_waiting_for(const char* what);

}  // namespace overspill::offload
