#pragma once

#include "overspill/error.h"
#include "src/engine/agreement.h"
#include "src/engine/fetch_order.h"
#include "src/engine/gradient_schedule.h"
#include "src/engine/weight_schedule.h"

namespace overspill::detail {

/// What the three kinds of trainer's call share: passes, steps, and access to the state.
struct Context {
  Context(const Layout& layout, const MemoryMap& map, Runtime& runtime, Agreement& agreement)
      : layout(layout),
        map(map),
        runtime(runtime),
        agreement(agreement),
        schedule(layout, map, runtime),
        updates(schedule),
        weights(schedule, updates),
        gradients(schedule, updates),
        order(layout.units()) {}

  /// Waits for the region, and lets the calling thread read or write it.
  template <typename Use>
  void on_host(const Access& access, const Use& use) {
    Visit visit;
    (access.writes ? visit.writes : visit.reads).push_back(access.region);
    const OpId id = schedule.add(std::move(visit));
    try {
      use(runtime.memory(access.region));
    } catch (...) {
      schedule.leave(id);
      throw;
    }
    schedule.leave(id);
  }

  /// Starts on the units that are expected next, as far as free slots go, and stops at one that
  /// `wanted` rules out. It issues no collective. Returns the first of them.
  std::optional<std::size_t> prefetch(const std::function<bool(std::size_t)>& wanted) {
    std::vector<std::size_t> started;
    for (const std::size_t unit : order.upcoming(kPrefetchUnits)) {
      if (!wanted(unit) || !weights.load(unit, started)) break;
      started.push_back(unit);
    }
    return started.empty() ? std::nullopt : std::optional(started.front());
  }

  static constexpr std::size_t kPrefetchUnits = 4;

  const Layout& layout;
  const MemoryMap& map;
  Runtime& runtime;
  Agreement& agreement;

  Schedule schedule;
  UpdateSchedule updates;
  WeightSchedule weights;
  GradientSchedule gradients;
  FetchOrder order;
};

/// A gradient slot, for as long as operations on it are being scheduled.
class GradientSlot {
 public:
  explicit GradientSlot(GradientSchedule& gradients)
      : gradients_(gradients), index_(gradients.take_slot()) {}
  GradientSlot(const GradientSlot&) = delete;
  GradientSlot& operator=(const GradientSlot&) = delete;
  ~GradientSlot() { gradients_.return_slot(index_); }

  std::size_t index() const { return index_; }

 private:
  GradientSchedule& gradients_;
  std::size_t index_;
};

}  // namespace overspill::detail
