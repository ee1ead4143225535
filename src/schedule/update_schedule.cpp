#include "src/schedule/update_schedule.h"

#include <algorithm>

namespace overspill::detail {
namespace {

using kernels::AdamSegment;

/// The segments cut down to a tile, and counted from its start.
std::vector<AdamSegment> within(const std::vector<AdamSegment>& segments, const Extent& tile) {
  std::vector<AdamSegment> inside;
  auto segment = std::partition_point(segments.begin(), segments.end(), [&](const AdamSegment& s) {
    return s.first + s.count <= tile.first;
  });
  for (; segment != segments.end() && segment->first < tile.end(); ++segment) {
    const Extent part = tile.overlap({segment->first, segment->count});
    inside.push_back({part.first - tile.first, part.count, segment->scalars});
  }
  return inside;
}

/// Where an update finds a plane's shard. It is empty if the flat lacks the plane.
Array shard_for(const Cells& cell, const PlaneSpec& spec, const UpdateRoute& route) {
  return spec.role == Role::Gradients && route.gradient ? *route.gradient
                                                        : cell.shard_of(spec.plane);
}

}  // namespace

UpdateSchedule::UpdateSchedule(Schedule& schedule) : schedule_(schedule) {
  for (const Flat& flat : schedule.layout().flats()) {
    flats_.emplace_back().steps.resize(flat.members.size());
  }
}

bool UpdateSchedule::record(std::size_t flat, const StepSettings& settings,
                            const std::vector<bool>& used, double gradient_scale) {
  run(flat);
  FlatState& state = flats_[flat];
  const Extent shard = schedule_.map().cells[flat].shard;
  std::vector<AdamSegment> segments;
  state.counted.clear();
  for (std::size_t member = 0; member < used.size(); ++member) {
    const auto& setting = settings[flat][member];
    if (!used[member] || !setting) continue;
    state.counted.push_back(member);
    const auto scalars = kernels::adam_scalars(*setting, ++state.steps[member], gradient_scale);
    const Extent part = shard.overlap(schedule_.layout().flat(flat).members[member].extent);
    if (part.count > 0) segments.push_back({part.first - shard.first, part.count, scalars});
  }
  if (state.counted.empty()) return false;
  state.pending = std::move(segments);
  return true;
}

void UpdateSchedule::restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments) {
  flats_[flat] = {.steps = std::move(steps), .has_moments = has_moments};
  forget_read_ahead();
}

void UpdateSchedule::run(std::size_t flat, const UpdateRoute& route) {
  FlatState& state = flats_[flat];
  if (!state.pending) return;
  const Cells& cell = schedule_.map().cells[flat];
  std::vector<Tier> tiers{memory_of(cell.update_on)};
  for (const PlaneSpec& spec : kPlanes) {
    if (const Array shard = shard_for(cell, spec, route); !shard.empty())
      tiers.push_back(shard.tier());
  }
  for (const Extent& tile : schedule_.tiles(cell.shard.count, tiers)) {
    run_tile(flat, tile, within(*state.pending, tile), route);
  }
  state.pending.reset();
  state.has_moments = true;
}

void UpdateSchedule::run_all() {
  for (std::size_t flat = 0; flat < flats_.size(); ++flat) run(flat);
}

void UpdateSchedule::run_tile(std::size_t flat, const Extent& tile,
                              std::vector<AdamSegment> segments, const UpdateRoute& route) {
  const Cells& cell = schedule_.map().cells[flat];
  if (segments.empty() && has_moments(flat)) {
    if (!route.weight_to) return;
    return schedule_.move(cell.shard_of(Plane::Weight)[tile], (*route.weight_to)[tile],
                          Staging::Update, Urgency::Fetch);
  }

  std::vector<Workspace> held;
  PlaneArrays operands;
  for (const PlaneSpec& spec : kPlanes) {
    if (cell[spec.plane].empty()) continue;
    operands[spec.plane] = *held.emplace_back(bring_operand(flat, spec, tile, route));
  }
  schedule_.add(
      Update{operands, std::move(segments), route.only_if_finite ? cell.total : Region{}});

  if (route.weight_to) schedule_.move(operands.weight, (*route.weight_to)[tile], Staging::Update);
  for (const PlaneSpec& spec : kPlanes) {
    if (cell[spec.plane].empty() || !spec.lasts()) continue;
    schedule_.move(operands[spec.plane], cell.shard_of(spec.plane)[tile], Staging::Update);
  }
}

Workspace UpdateSchedule::bring_operand(std::size_t flat, const PlaneSpec& spec, const Extent& tile,
                                        const UpdateRoute& route) {
  const Cells& cell = schedule_.map().cells[flat];
  const Array stored = shard_for(cell, spec, route)[tile];
  if (stored.tier() == Tier::Nvme) {
    const auto early = read_ahead_.extract(stored.region.offset);
    if (early) return schedule_.bring(early.mapped(), cell.update_on, Staging::Update);
  }
  Workspace near = schedule_.workspace(stored, cell.update_on, Staging::Update);
  if (spec.role == Role::Optimizer && !has_moments(flat)) {
    schedule_.clear(*near);
  } else if (near->region != stored.region) {
    const bool has_copy = spec.plane == Plane::Weight && route.weight_from;
    schedule_.move(has_copy ? (*route.weight_from)[tile] : stored, *near, Staging::Update);
  }
  return near;
}

void UpdateSchedule::read_ahead() {
  read_ahead_.clear();
  const Pool& spare = schedule_.map().ahead_buffers;
  for (std::size_t flat = 0; flat < flats_.size(); ++flat) {
    const Cells& cell = schedule_.map().cells[flat];
    std::vector<Array> on_drives;
    for (const PlaneSpec& spec : kPlanes) {
      const Array& plane = cell[spec.plane];
      if (spec.role == Role::Optimizer && plane.tier() == Tier::Nvme) on_drives.push_back(plane);
    }
    if (on_drives.empty() || !has_moments(flat) || pending(flat)) continue;
    for (const Extent& tile : schedule_.tiles(cell.shard.count, {Tier::Nvme})) {
      for (const Array& plane : on_drives) {
        if (read_ahead_.size() == spare.count) return;
        const Array stored = plane[tile];
        const Array buffer{spare[read_ahead_.size()].slice(0, stored.region.bytes), stored.type};
        schedule_.move(stored, buffer, Staging::Update, Urgency::ReadAhead);
        read_ahead_.emplace(stored.region.offset, buffer);
      }
    }
  }
}

}  // namespace overspill::detail
