#include "src/schedule/weight_schedule.h"

#include <algorithm>

#include "overspill/error.h"

namespace overspill::detail {

WeightSchedule::WeightSchedule(Schedule& schedule, UpdateSchedule& updates)
    : schedule_(schedule),
      updates_(updates),
      slots_(schedule.map().weight_slots.count),
      pins_(schedule.layout().units()),
      stale_(schedule.layout().flats().size()) {}

std::optional<std::size_t> WeightSchedule::slot_of(std::size_t unit) const {
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot].unit == unit) return slot;
  }
  return std::nullopt;
}

std::optional<std::size_t> WeightSchedule::victim(std::span<const std::size_t> spared) const {
  std::optional<std::size_t> chosen;
  const auto worth = [](const Slot& slot) {
    return std::pair(slot.unit.has_value(), slot.last_use);
  };
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    const Slot& slot = slots_[index];
    if (slot.pins > 0 || std::find(spared.begin(), spared.end(), slot.unit) != spared.end())
      continue;
    if (!chosen || worth(slot) < worth(slots_[*chosen])) chosen = index;
  }
  return chosen;
}

bool WeightSchedule::gathers_from_home(std::size_t flat) const {
  return schedule_.map().cells[flat].weight.tier() == Tier::Device;
}

bool WeightSchedule::load(std::size_t unit, std::span<const std::size_t> spared) {
  const MemoryMap& map = schedule_.map();
  const std::vector<std::size_t>& flats = schedule_.layout().flats_of(unit);
  if (map.resident[unit]) {
    for (const std::size_t flat : flats) updates_.run_weights(flat);
    return true;
  }
  if (slot_of(unit)) return true;
  const std::optional<std::size_t> slot = victim(spared);
  if (!slot) return false;

  slots_[*slot] = {unit, schedule_.layout().ranks() == 1, 0, ++clock_};
  ++loads_;
  schedule_.add(Discard{map.weight_slots[*slot]});
  for (const std::size_t flat : flats) {
    load_shard(flat, whole({unit, slot}, flat)[map.cells[flat].shard]);
  }
  return true;
}

void WeightSchedule::load_shard(std::size_t flat, const Array& to) {
  if (gathers_from_home(flat)) return updates_.run_weights(flat);
  // A pending update has the new weights in staging, which saves reading them back.
  if (updates_.next_part(flat) == UpdateSchedule::Part::Weights) {
    return updates_.run_weights(flat, {.weight_to = to});
  }
  const Array home = schedule_.map().cells[flat].shard_of(Plane::Weight);
  for (const Extent& tile : schedule_.tiles(home.size(), {home.tier()})) {
    schedule_.move(home[tile], to[tile], Staging::Fetch, Urgency::Fetch);
  }
}

bool WeightSchedule::needs_gather(std::size_t unit) const {
  if (schedule_.layout().ranks() == 1) return false;
  if (!schedule_.map().resident[unit]) {
    const std::optional<std::size_t> slot = slot_of(unit);
    return !slot || !slots_[*slot].gathered;
  }
  const std::vector<std::size_t>& flats = schedule_.layout().flats_of(unit);
  return std::any_of(flats.begin(), flats.end(), [&](std::size_t flat) { return stale_[flat]; });
}

void WeightSchedule::gather(std::size_t unit) {
  // The trainer may be reading a whole, pinned copy, so the gather needs a slot of its own.
  if (const auto old = slot_of(unit); old && slots_[*old].gathered && slots_[*old].pins > 0) {
    slots_[*old].unit.reset();
  }
  if (!load(unit)) throw Error("Internal error: no slot is left for a gather.");
  const Pin place{unit, slot_of(unit)};
  for (const std::size_t flat : schedule_.layout().flats_of(unit)) {
    if (!place.slot && !stale_[flat]) continue;
    const Cells& cell = schedule_.map().cells[flat];
    const Array all = whole(place, flat);
    const Array part = gathers_from_home(flat) ? cell.shard_of(Plane::Weight) : all[cell.shard];
    schedule_.collective(Collective::Kind::AllGather, all, part.region);
    stale_[flat] = false;
  }
  if (place.slot) slots_[*place.slot].gathered = true;
}

WeightSchedule::Pin WeightSchedule::pin(std::size_t unit) {
  const Pin pin{unit, slot_of(unit)};
  ++pins_[unit];
  if (pin.slot) ++slots_[*pin.slot].pins;
  return pin;
}

void WeightSchedule::unpin(const Pin& pin) {
  --pins_[pin.unit];
  if (!pin.slot) return;
  --slots_[*pin.slot].pins;
  slots_[*pin.slot].last_use = ++clock_;
}

Array WeightSchedule::whole(const Pin& pin, std::size_t flat) const {
  const Cells& cell = schedule_.map().cells[flat];
  return pin.slot ? in_slot(cell.in_weight_slot, schedule_.map().weight_slots[*pin.slot])
                  : cell.weight;
}

bool WeightSchedule::any_pinned() const {
  return std::any_of(pins_.begin(), pins_.end(), [](std::size_t pins) { return pins > 0; });
}

bool WeightSchedule::would_exceed(std::size_t unit, std::size_t limit) const {
  if (schedule_.map().resident[unit]) return false;
  const auto others = std::count_if(slots_.begin(), slots_.end(), [&](const Slot& slot) {
    return slot.pins > 0 && slot.unit != unit;
  });
  return static_cast<std::size_t>(others) >= limit;
}

std::optional<Array> WeightSchedule::copy_of_shard(std::size_t flat) const {
  const std::size_t unit = schedule_.layout().flat(flat).unit;
  const std::optional<std::size_t> slot = slot_of(unit);
  if (!slot || gathers_from_home(flat)) return std::nullopt;
  return whole({unit, slot}, flat)[schedule_.map().cells[flat].shard];
}

void WeightSchedule::invalidate(std::size_t flat) {
  const Cells& cell = schedule_.map().cells[flat];
  stale_[flat] = cell.weight.size() > cell.shard.count;
  if (const auto slot = slot_of(schedule_.layout().flat(flat).unit)) slots_[*slot].unit.reset();
}

}  // namespace overspill::detail
