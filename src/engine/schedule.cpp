#include "src/engine/schedule.h"

#include <algorithm>

#include "overspill/error.h"

namespace overspill::detail {

Region Ring::next() {
  if (pool_.count == 0)
    throw Error("Internal error: the plan lacks a pool that the schedule uses.");
  return pool_[turn_++ % pool_.count];
}

Schedule::Schedule(const Layout& layout, const MemoryMap& map, Runtime& runtime)
    : layout_(layout),
      map_(map),
      runtime_(runtime),
      hazards_([&runtime](OpId id) { return runtime.finished(id); }),
      device_staging_(map.device_buffers) {}

OpId Schedule::add(Operation operation) {
  const OpId id = next_id_++;
  const std::vector<OpId> after = hazards_.record(id, accesses_of(operation));
  runtime_.add(id, std::move(operation), after);
  return id;
}

void Schedule::collective(Collective::Kind kind, const Array& whole, const Region& part) {
  add(Collective{kind, whole, part, caller_});
}

void Schedule::move(const Array& from, const Array& to, Ring& staging, Urgency urgency) {
  if (from.region == to.region) return;
  Region source = from.region;
  if (from.tier() != Tier::Host && to.tier() != Tier::Host && from.tier() != to.tier()) {
    source = staging.next().slice(0, from.region.bytes);
    add(Move{from.region, source, urgency});
  }
  add(Move{source, to.region, to.tier() == Tier::Nvme ? Urgency::Write : urgency});
}

Array Schedule::workspace(const Array& home, Tier side, Ring& staging) {
  if (home.tier() == side) return home;
  Ring& ring = side == Tier::Device ? device_staging_ : staging;
  return {ring.next().slice(0, home.region.bytes), home.dtype};
}

Array Schedule::bring(const Array& home, Tier side, Ring& staging) {
  const Array near = workspace(home, side, staging);
  move(home, near, staging);
  return near;
}

std::vector<Extent> Schedule::tiles(std::uint64_t count, std::initializer_list<Tier> tiers) const {
  const bool on_device =
      std::all_of(tiers.begin(), tiers.end(), [](Tier tier) { return tier == Tier::Device; });
  return Extent{0, count}.pieces(on_device ? count : map_.tile_elements);
}

}  // namespace overspill::detail
