#include "kernels/host/workers.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_scheduler_observer.h>
#include <sched.h>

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

/// TBB's threads are shared with the rest of the process, so they get their masks back.
class Confiner final : public tbb::task_scheduler_observer {
 public:
  Confiner(tbb::task_arena& arena, std::vector<int> cores)
      : tbb::task_scheduler_observer(arena), cores_(std::move(cores)) {
    CPU_ZERO(&process_mask_);
    if (!cores_.empty() && sched_getaffinity(0, sizeof process_mask_, &process_mask_) == 0) {
      observe(true);
    }
  }
  ~Confiner() override { observe(false); }

  void on_scheduler_entry(bool is_worker) override {
    if (is_worker) confine_thread(cores_);
  }
  void on_scheduler_exit(bool is_worker) override {
    if (is_worker) sched_setaffinity(0, sizeof process_mask_, &process_mask_);
  }

 private:
  std::vector<int> cores_;
  cpu_set_t process_mask_{};
};

}  // namespace

void confine_thread(std::span<const int> cores) {
  if (cores.empty()) return;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

struct Workers::Arena {
  Arena(int threads, std::vector<int> cores) : arena(threads), confiner(arena, std::move(cores)) {}

  tbb::task_arena arena;
  Confiner confiner;
};

Workers::Workers(int threads, std::vector<int> cores)
    : arena_(threads > 1 ? std::make_unique<Arena>(threads, std::move(cores)) : nullptr) {}

Workers::~Workers() = default;

void Workers::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (!arena_ || count < 2) {
    for (std::size_t i = 0; i < count; ++i) task(i);
    return;
  }
  char fork = 0;
  char join = 0;
  OVERSPILL_PUBLISH(&fork);
  arena_->arena.execute([&] {
    tbb::parallel_for(std::size_t{0}, count, [&](std::size_t i) {
      OVERSPILL_OBSERVE(&fork);
      task(i);
      OVERSPILL_PUBLISH(&join);
    });
  });
  OVERSPILL_OBSERVE(&join);
}

}  // namespace overspill::kernels
