#include "src/engine/update_schedule.h"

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

std::vector<Array> optimizer_planes(const Cells& cell) {
  std::vector<Array> planes{cell.exp_avg, cell.exp_avg_sq};
  if (!cell.remainder.region.empty()) planes.push_back(cell.remainder);
  return planes;
}

}  // namespace

UpdateSchedule::UpdateSchedule(Schedule& schedule)
    : schedule_(schedule), staging_(schedule.map().update_buffers) {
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
  const Tier gradient_tier = route.gradient.value_or(cell.gradient_shard).tier();
  for (const Extent& tile : schedule_.tiles(
           cell.shard.count, {cell.weight.tier(), cell.exp_avg.tier(), gradient_tier})) {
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
  const Array weight_home = cell.weight_shard[tile];
  const bool exists = flats_[flat].has_moments;
  if (segments.empty() && exists) {
    if (route.weight_to)
      schedule_.move(weight_home, (*route.weight_to)[tile], staging_, Urgency::Fetch);
    return;
  }

  const Tier side = cell.exp_avg.tier() == Tier::Device ? Tier::Device : Tier::Host;
  const Array weight = schedule_.workspace(weight_home, side, staging_);
  const bool use_copy = route.weight_from && weight_home.tier() != side;
  schedule_.move(use_copy ? (*route.weight_from)[tile] : weight_home, weight, staging_);
  const Array gradient =
      schedule_.bring(route.gradient.value_or(cell.gradient_shard)[tile], side, staging_);
  const std::vector<Array> planes = optimizer_planes(cell);
  std::array<Array, 3> state{};
  for (std::size_t i = 0; i < planes.size(); ++i) {
    state.at(i) = bring_state(planes[i][tile], side, exists);
  }

  schedule_.add(Update{weight, state[2].region, state[0].region, state[1].region, gradient,
                       std::move(segments), route.only_if_finite ? cell.total : Region{}});

  if (route.weight_to) schedule_.move(weight, (*route.weight_to)[tile], staging_);
  schedule_.move(weight, weight_home, staging_);
  for (std::size_t i = 0; i < planes.size(); ++i) {
    schedule_.move(state.at(i), planes[i][tile], staging_);
  }
}

Array UpdateSchedule::bring_state(const Array& home, Tier side, bool exists) {
  if (!exists) {
    const Array fresh = schedule_.workspace(home, side, staging_);
    schedule_.clear(fresh);
    return fresh;
  }
  if (home.tier() == Tier::Nvme) {
    if (const auto early = read_ahead_.extract(home.region.offset)) return early.mapped();
  }
  return schedule_.bring(home, side, staging_);
}

void UpdateSchedule::read_ahead() {
  read_ahead_.clear();
  const Pool& spare = schedule_.map().ahead_buffers;
  for (std::size_t flat = 0; flat < flats_.size(); ++flat) {
    const Cells& cell = schedule_.map().cells[flat];
    if (cell.exp_avg.tier() != Tier::Nvme || !has_moments(flat) || pending(flat)) continue;
    for (const Extent& tile : schedule_.tiles(cell.shard.count, {Tier::Nvme})) {
      for (const Array& plane : optimizer_planes(cell)) {
        if (read_ahead_.size() == spare.count) return;
        const Array home = plane[tile];
        const Array buffer{spare[read_ahead_.size()].slice(0, home.region.bytes), home.dtype};
        schedule_.move(home, buffer, staging_, Urgency::ReadAhead);
        read_ahead_.emplace(home.region.offset, buffer);
      }
    }
  }
}

}  // namespace overspill::detail
