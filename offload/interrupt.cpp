#include "offload/interrupt.h"

#include <fmt/core.h>

#include <atomic>
#include <utility>

namespace overspill::offload {
namespace {

std::atomic<std::uint64_t> interrupts = 0;
static_assert(decltype(interrupts)::is_always_lock_free, "A signal handler adds to it.");

thread_local std::optional<std::uint64_t> interrupts_before_call;

}  // namespace

void count_interrupt() noexcept {
  ++interrupts;
}

InterruptibleCall::InterruptibleCall() : outer_(interrupts_before_call) {
  interrupts_before_call = outer_.value_or(interrupts);
}

InterruptibleCall::~InterruptibleCall() {
  interrupts_before_call = outer_;
}

InterruptWatch::InterruptWatch()
    : interrupts_before_(interrupts_before_call.value_or(interrupts)) {}

bool InterruptWatch::interrupted() const {
  return interrupts != interrupts_before_;
}

bool InterruptWatch::gives_up(std::uint64_t progress) {
  if (!interrupted()) return false;
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(progress_, progress) != progress || !still_since_) still_since_ = now;
  return now - *still_since_ >= kPatience;
}

InterruptedError interrupted_waiting_for(const char* what) {
  InterruptedError error(fmt::format("The engine was interrupted while it waited for {}.", what));
  return error;
}

}  // namespace overspill::offload
