#pragma once

#include <atomic>
#include <thread>

#include "offload/tiers.h"

namespace overspill::test {

/// Sees each request, with its number, and may change it. False means that it has dealt with it.
using Fault = std::function<bool(nvme::IoRequest&, std::uint64_t)>;

inline offload::QueueWrapper with_fault(const Fault& fault) {
  struct Faulty final : nvme::IoQueue {
    Faulty(std::unique_ptr<nvme::IoQueue> real, Fault fault)
        : fault(std::move(fault)), real(std::move(real)) {}
    void submit(nvme::IoRequest request) override {
      if (fault(request, count++)) real->submit(std::move(request));
    }
    const char* name() const override { return real->name(); }

    Fault fault;
    std::atomic<std::uint64_t> count = 0;
    std::unique_ptr<nvme::IoQueue> real;
  };
  return [fault](std::unique_ptr<nvme::IoQueue> real) {
    return std::make_unique<Faulty>(std::move(real), fault);
  };
}

/// Lets the request run, and then reports this result for it.
inline void report_instead(nvme::IoRequest& request, std::int64_t result) {
  request.done = [done = std::move(request.done), result](std::int64_t) { done(result); };
}

/// Holds some completions up, so that requests overtake each other.
inline Fault slow_disk(unsigned seed) {
  return [seed](nvme::IoRequest& request, std::uint64_t number) {
    if ((number * 2654435761U + seed) % 7 > 0) return true;
    request.done = [done = std::move(request.done)](std::int64_t result) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      done(result);
    };
    return true;
  };
}

}  // namespace overspill::test
