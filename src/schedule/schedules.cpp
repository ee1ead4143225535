#include "src/schedule/schedules.h"

namespace overspill::detail {

Schedules::Schedules(const Layout& layout, const MemoryMap& map, Runtime& runtime,
                     Agreement& agreement)
    : layout(layout),
      map(map),
      runtime(runtime),
      agreement(agreement),
      schedule(layout, map, runtime),
      updates(schedule),
      update_queue(layout, map, updates),
      weights(schedule, updates),
      gradients(map.replicated[Role::Gradients]
                    ? make_replicated_gradients(schedule, updates, agreement)
                    : make_sharded_gradients(schedule, updates, agreement)),
      activations(schedule),
      order(layout.units()) {}

void Schedules::on_host(const Access& access,
                        const std::function<void(std::span<std::byte>)>& use) {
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

std::optional<std::size_t> Schedules::prefetch(const std::function<bool(std::size_t)>& wanted) {
  constexpr std::size_t kPrefetchUnits = 4;
  std::vector<std::size_t> started;
  for (const std::size_t unit : order.upcoming(kPrefetchUnits)) {
    if (!wanted(unit) || !weights.load(unit, started)) break;
    started.push_back(unit);
  }
  return started.empty() ? std::nullopt : std::optional(started.front());
}

}  // namespace overspill::detail
