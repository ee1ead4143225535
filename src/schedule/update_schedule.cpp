#include "src/schedule/update_schedule.h"

#include <algorithm>

namespace overspill::detail {
namespace {

using kernels::AdamPass;
using kernels::AdamSegment;

/// The segments cut down to a tile, and counted from its start.
std::vector<AdamSegment> within(const std::vector<AdamSegment>& segments, const Extent& tile) {
  std::vector<AdamSegment> inside;
  auto segment = std::partition_point(segments.begin(), segments.end(), [&](const AdamSegment& s) {
    return s.first + s.count <= tile.first;
  });
  for (; segment != segments.end() && segment->first < tile.end(); ++segment) {
    const Extent part = tile.overlap({segment->first, segment->count});
    inside.push_back(segment->part(part.first - segment->first, part.count));
    inside.back().first -= tile.first;
  }
  return inside;
}

/// Where an update finds a plane's shard. It is empty if the flat lacks the plane.
Array shard_for(const Cells& cell, const PlaneSpec& spec, const UpdateRoute& route) {
  return spec.role == Role::Gradients && route.gradient ? *route.gradient
                                                        : cell.shard_of(spec.plane);
}

/// With a ring each, units in RAM and units on the drives are updated at the same time.
Staging staging_of(const Cells& cell) {
  return cell.uses_drives ? Staging::DriveUpdate : Staging::Update;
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
  kernels::FormSpec needs{0, true};
  state.counted.clear();
  for (std::size_t member = 0; member < used.size(); ++member) {
    const auto& setting = settings[flat][member];
    if (!used[member] || !setting) continue;
    ++state.steps[member];
    if (setting->form == kernels::Form::None) {
      state.has_own_steps = true;
      continue;
    }
    state.counted.push_back(member);
    const kernels::FormSpec& form = spec_of(setting->form);
    needs = {std::max(needs.moments, form.moments), needs.can_split && form.can_split};
    const auto& [id, extent] = schedule_.layout().flat(flat).members[member];
    const Extent part = shard.overlap(extent);
    if (part.count == 0) continue;
    const auto step = state.steps[member] - state.missed.of(member, shard.first / shard.count);
    segments.push_back(
        {part.first - shard.first, part.count,
         kernels::adam_scalars(*setting, step, gradient_scale),
         rounding_seed(schedule_.layout().tensor(id), step, part.first - extent.first)});
  }
  if (state.counted.empty()) return false;
  state.segments = std::move(segments);
  state.needs = needs;
  state.next = Part::Weights;
  return true;
}

void UpdateSchedule::restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments) {
  flats_[flat] = {.steps = std::move(steps), .has_moments = has_moments};
  forget_read_ahead();
}

void UpdateSchedule::run_in_one_pass(std::size_t flat, const UpdateRoute& route) {
  FlatState& state = flats_[flat];
  if (state.next != Part::Weights) return;
  sweep(flat, AdamPass::Whole, route);
  state.has_moments = true;
  state.next = Part::None;
}

void UpdateSchedule::run_weights(std::size_t flat, const UpdateRoute& route) {
  // The first update reads no moments, so a second pass would save little.
  if (schedule_.map().cells[flat].moments_due == MomentsDue::WithWeights || !has_moments(flat) ||
      !flats_[flat].needs.can_split) {
    return run_in_one_pass(flat, route);
  }
  if (next_part(flat) != Part::Weights) return;
  sweep(flat, AdamPass::Weights, route);
  flats_[flat].next = Part::UseOfGradient;
}

void UpdateSchedule::run_use_of_gradient(std::size_t flat) {
  const Cells& cell = schedule_.map().cells[flat];
  if (cell.kept_gradient.empty()) return run(flat);
  run_weights(flat);
  if (next_part(flat) != Part::UseOfGradient) return;
  const Array gradient = cell.shard_of(Plane::Gradient);
  for (const Extent& tile : schedule_.tiles(gradient.size(), {cell.kept_gradient.tier()})) {
    const Workspace near =
        schedule_.bring(gradient[tile], Side::Host, staging_of(cell), Urgency::Moments);
    schedule_.move(*near, cell.kept_gradient[tile], staging_of(cell), Urgency::Moments);
  }
  flats_[flat].next = Part::Moments;
}

void UpdateSchedule::run(std::size_t flat) {
  run_in_one_pass(flat, {});
  if (next_part(flat) == Part::None) return;
  UpdateRoute route;
  if (next_part(flat) == Part::Moments) route.gradient = schedule_.map().cells[flat].kept_gradient;
  sweep(flat, AdamPass::Moments, route);
  flats_[flat].next = Part::None;
}

void UpdateSchedule::run_all() {
  for (std::size_t flat = 0; flat < flats_.size(); ++flat) run(flat);
}

void UpdateSchedule::sweep(std::size_t flat, AdamPass pass, const UpdateRoute& route) {
  const Cells& cell = schedule_.map().cells[flat];
  std::vector<Tier> tiers{memory_of(cell.update_on)};
  for (const PlaneSpec& spec : kPlanes) {
    const Array shard = shard_for(cell, spec, route);
    if (!shard.empty() && spec.read_by(pass)) tiers.push_back(shard.tier());
  }
  Urgency urgency = pass == AdamPass::Moments ? Urgency::Moments : Urgency::Update;
  if (std::ranges::count(tiers, Tier::Device) == std::ssize(tiers)) urgency = Urgency::Normal;
  const Sweep sweep{flat, pass, route, urgency};
  for (const Extent& tile : schedule_.tiles(cell.shard.count, tiers)) run_tile(sweep, tile);
}

void UpdateSchedule::run_tile(const Sweep& sweep, const Extent& tile) {
  const auto& [flat, pass, route, urgency] = sweep;
  const Cells& cell = schedule_.map().cells[flat];
  std::vector<AdamSegment> segments = within(flats_[flat].segments, tile);
  if (segments.empty() && has_moments(flat)) {
    if (!route.weight_to) return;
    return schedule_.move(cell.shard_of(Plane::Weight)[tile], (*route.weight_to)[tile],
                          Staging::Fetch, Urgency::Fetch);
  }

  // The first update zeroes every plane.
  const int moments = has_moments(flat) ? flats_[flat].needs.moments : 2;
  std::vector<Workspace> held;
  PlaneArrays operands;
  for (const PlaneSpec& spec : kPlanes) {
    if (cell[spec.plane].empty() || !spec.read_by(pass) || !spec.used_with(moments)) continue;
    operands[spec.plane] = *held.emplace_back(bring_operand(sweep, spec, tile));
  }
  schedule_.add(Update{operands, std::move(segments), route.only_if_finite ? cell.total : Region{},
                       pass, urgency});

  if (route.weight_to) {
    schedule_.move(operands.weight, (*route.weight_to)[tile], staging_of(cell), urgency);
  }
  for (const PlaneSpec& spec : kPlanes) {
    if (operands[spec.plane].empty() || !spec.written_by(pass)) continue;
    schedule_.move(operands[spec.plane], cell.shard_of(spec.plane)[tile], staging_of(cell),
                   urgency);
  }
}

Workspace UpdateSchedule::bring_operand(const Sweep& sweep, const PlaneSpec& spec,
                                        const Extent& tile) {
  const Cells& cell = schedule_.map().cells[sweep.flat];
  const Array stored = shard_for(cell, spec, sweep.route)[tile];
  if (stored.tier() == Tier::Nvme) {
    if (const auto early = read_ahead_.extract(stored.region.offset)) {
      return schedule_.bring(early.mapped(), cell.update_on, staging_of(cell), sweep.urgency);
    }
  }
  Workspace near = schedule_.workspace(stored, cell.update_on, staging_of(cell));
  if (spec.role == Role::Optimizer && !has_moments(sweep.flat)) {
    schedule_.clear(*near);
  } else if (near->region != stored.region) {
    const std::optional<Array>& copy = sweep.route.weight_from;
    schedule_.move(spec.plane == Plane::Weight && copy ? (*copy)[tile] : stored, *near,
                   staging_of(cell), sweep.urgency);
  }
  return near;
}

void UpdateSchedule::open_state(std::size_t flat) {
  run(flat);
  if (std::exchange(flats_[flat].has_moments, true)) return;
  const Cells& cell = schedule_.map().cells[flat];
  for (const PlaneSpec& spec : kPlanes) {
    const Array& plane = cell[spec.plane];
    if (spec.role != Role::Optimizer || plane.empty()) continue;
    const Side side = plane.tier() == Tier::Device ? Side::Device : Side::Host;
    for (const Extent& tile : schedule_.tiles(cell.shard.count, {plane.tier()})) {
      const Workspace zeros = schedule_.workspace(plane[tile], side, Staging::Fetch);
      schedule_.clear(*zeros);
      schedule_.move(*zeros, plane[tile], Staging::Fetch);
    }
  }
}

void UpdateSchedule::read_ahead() {
  read_ahead_.clear();
  const Pool& spare = schedule_.map().ahead_buffers;
  for (std::size_t flat = 0; flat < flats_.size(); ++flat) {
    const Cells& cell = schedule_.map().cells[flat];
    std::vector<Array> on_drives;
    for (const PlaneSpec& spec : kPlanes) {
      const Array& plane = cell[spec.plane];
      if (flats_[flat].has_own_steps || !spec.used_with(flats_[flat].needs.moments)) continue;
      if (spec.role == Role::Optimizer && plane.tier() == Tier::Nvme) on_drives.push_back(plane);
    }
    if (on_drives.empty() || !has_moments(flat) || next_part(flat) != Part::None) continue;
    for (const Extent& tile : schedule_.tiles(cell.shard.count, {Tier::Nvme})) {
      for (const Array& plane : on_drives) {
        if (read_ahead_.size() == spare.count) return;
        const Array stored = plane[tile];
        const Array buffer{spare[read_ahead_.size()].slice(0, stored.region.bytes), stored.type};
        schedule_.move(stored, buffer, staging_of(cell), Urgency::ReadAhead);
        read_ahead_.emplace(stored.region.offset, buffer);
      }
    }
  }
}

}  // namespace overspill::detail
