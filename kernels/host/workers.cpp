#include "kernels/host/workers.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

// ThreadSanitizer cannot see the ordering inside TBB's prebuilt library. Its preset therefore
// leaves this file uninstrumented, and the fork and the join are declared to it here.
#ifdef OVERSPILL_TSAN
#include <sanitizer/tsan_interface.h>
#define OVERSPILL_PUBLISH(address) __tsan_release(address)
#define OVERSPILL_OBSERVE(address) __tsan_acquire(address)
#else
#define OVERSPILL_PUBLISH(address) static_cast<void>(address)
#define OVERSPILL_OBSERVE(address) static_cast<void>(address)
#endif

namespace overspill::kernels {
namespace {

cpu_set_t mask_of(std::span<const int> cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : cores) CPU_SET(core, &mask);
  return mask;
}

/// Confines a thread to some cores, and then restores its affinity mask, because TBB's threads are
/// shared with the rest of the process. A task_scheduler_observer would do this less often, but TBB
/// leaks one that a worker still holds.
class Confinement {
 public:
  explicit Confinement(const cpu_set_t* cores)
      : changed_(cores != nullptr && sched_getaffinity(0, sizeof before_, &before_) == 0 &&
                 !CPU_EQUAL(cores, &before_) && sched_setaffinity(0, sizeof *cores, cores) == 0) {}
  Confinement(const Confinement&) = delete;
  Confinement& operator=(const Confinement&) = delete;
  ~Confinement() {
    if (changed_) sched_setaffinity(0, sizeof before_, &before_);
  }

 private:
  cpu_set_t before_{};
  bool changed_;
};

}  // namespace

void confine_thread(std::span<const int> cores) {
  if (cores.empty()) return;
  const cpu_set_t mask = mask_of(cores);
  sched_setaffinity(0, sizeof mask, &mask);
}

struct Workers::Arena {
  Arena(int threads, std::span<const int> cores) : arena(threads), mask(mask_of(cores)) {}

  tbb::task_arena arena;
  cpu_set_t mask;
};

Workers::Workers(int threads, const std::vector<int>& cores)
    : threads_(static_cast<std::size_t>(std::max(threads, 1))),
      arena_(threads > 1 ? std::make_unique<Arena>(threads, cores) : nullptr) {}

Workers::~Workers() = default;

void Workers::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (!arena_ || count < 2) {
    for (std::size_t i = 0; i < count; ++i) task(i);
    return;
  }
  const bool confines = CPU_COUNT(&arena_->mask) > 0;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<std::size_t> next = 0;
  char fork = 0;
  char join = 0;
  OVERSPILL_PUBLISH(&fork);
  arena_->arena.execute([&] {
    tbb::parallel_for(std::size_t{0}, std::min(count, threads_), [&](std::size_t) {
      OVERSPILL_OBSERVE(&fork);
      const bool is_worker = std::this_thread::get_id() != caller;
      const Confinement confinement(confines && is_worker ? &arena_->mask : nullptr);
      for (std::size_t i = next++; i < count; i = next++) task(i);
      OVERSPILL_PUBLISH(&join);
    });
  });
  OVERSPILL_OBSERVE(&join);
}

}  // namespace overspill::kernels
