#include "src/schedule/schedule.h"

#include <algorithm>

namespace overspill::detail {

Schedule::Schedule(const Layout& layout, const MemoryMap& map, Runtime& runtime)
    : layout_(layout),
      map_(map),
      runtime_(runtime),
      hazards_([&runtime](OpId id) { return runtime.finished(id); }),
      device_ring_(map.device_buffers),
      host_rings_{Ring(map.fetch_buffers), Ring(map.gradient_buffers), Ring(map.update_buffers),
                  Ring(map.drive_update_buffers), Ring(map.activation_buffers)} {}

OpId Schedule::add(Operation operation) {
  const OpId id = next_id_++;
  const std::vector<OpId> after = hazards_.record(id, accesses_of(operation));
  runtime_.add(id, std::move(operation), after);
  return id;
}

void Schedule::collective(Collective::Kind kind, const Array& whole, const Region& part) {
  add(Collective{kind, whole, part, caller_});
}

void Schedule::move(const Array& from, const Array& to, Staging staging, Urgency urgency) {
  if (from.region == to.region) return;
  const bool direct =
      from.tier() == Tier::Host || to.tier() == Tier::Host || from.tier() == to.tier();
  const Workspace source = direct ? Workspace(from) : workspace(from, Side::Host, staging);
  if (!direct) add(Move{from.region, source->region, urgency});
  add(Move{source->region, to.region,
           to.tier() == Tier::Nvme ? std::max(urgency, Urgency::Write) : urgency});
}

Workspace Schedule::workspace(const Array& tile, Side side, Staging staging) {
  if (tile.tier() == memory_of(side)) return Workspace(tile);
  if (staging == Staging::DriveUpdate && map_.drive_update_buffers.count == 0) {
    staging = Staging::Update;  // The smallest pools have one ring for both.
  }
  return {side == Side::Device ? device_ring_ : host_rings_.at(static_cast<std::size_t>(staging)),
          tile};
}

Workspace Schedule::bring(const Array& tile, Side side, Staging staging, Urgency urgency) {
  Workspace near = workspace(tile, side, staging);
  move(tile, *near, staging, urgency);
  return near;
}

void Schedule::clear(const Array& array) {
  // Zero has the same bits in every type, so a type that the kernels lack is cleared as bf16.
  const bool has_kernels = spec_of(array.type).dtype.has_value();
  add(Accumulate{{array.region, has_kernels ? array.type : ElementType::BFloat16}, {}, 0});
}

std::vector<Extent> Schedule::tiles(std::uint64_t count, const std::vector<Tier>& tiers) const {
  const bool on_device =
      std::all_of(tiers.begin(), tiers.end(), [](Tier tier) { return tier == Tier::Device; });
  return Extent{0, count}.pieces(on_device ? count : map_.tile_elements);
}

}  // namespace overspill::detail
