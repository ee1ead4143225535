#include "src/schedule/gradient_schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

void merge(std::vector<bool>& flags, const std::vector<bool>& more) {
  for (std::size_t i = 0; i < flags.size(); ++i) flags[i] = flags[i] || more[i];
}

}  // namespace

bool any_of(const std::vector<bool>& flags) {
  return std::find(flags.begin(), flags.end(), true) != flags.end();
}

GradientSchedule::GradientSchedule(Schedule& schedule, UpdateSchedule& updates,
                                   Agreement& agreement)
    : schedule_(schedule),
      updates_(updates),
      agreement_(agreement),
      free_slots_(schedule.map().gradient_slots.count) {
  std::iota(free_slots_.begin(), free_slots_.end(), 0);
  for (const Flat& flat : schedule.layout().flats()) {
    flats_.emplace_back().used.resize(flat.members.size());
  }
}

std::size_t GradientSchedule::take_slot() {
  if (free_slots_.empty()) throw Error("Internal error: no gradient slot is free.");
  const std::size_t slot = free_slots_.front();
  free_slots_.pop_front();
  return slot;
}

void GradientSchedule::return_slot(std::size_t slot, bool drains) {
  free_slots_.insert(drains ? free_slots_.end() : free_slots_.begin(), slot);
}

Array GradientSchedule::whole(std::size_t slot, std::size_t flat) const {
  return in_slot(schedule_.map().cells[flat].in_gradient_slot,
                 schedule_.map().gradient_slots[slot]);
}

Array GradientSchedule::place_for_new(std::size_t slot, std::size_t flat) {
  const Cells& cell = schedule_.map().cells[flat];
  const Array packed = whole(slot, flat);
  const bool alike = cell.gradient.tier() == packed.tier() && cell.gradient.type == packed.type &&
                     cell.gradient.size() == packed.size();
  // Moments that are written late may still need the plane, and the trainer would wait for them.
  if (!alike || flats_[flat].stored || cell.moments_due != MomentsDue::WithWeights) return packed;
  updates_.run_use_of_gradient(flat);
  return cell.gradient;
}

std::vector<bool> GradientSchedule::members_of(std::size_t flat,
                                               const std::vector<bool>& by_tensor) const {
  std::vector<bool> flags;
  for (const Member& member : schedule_.layout().flat(flat).members) {
    flags.push_back(by_tensor[member.id.index]);
  }
  return flags;
}

Region GradientSchedule::measure(std::size_t flat, std::uint64_t first, const Array& values) {
  const Cells& cell = schedule_.map().cells[flat];
  const std::uint64_t offset = first / kernels::kNormBlock * sizeof(double);
  const std::uint64_t bytes =
      round_up(values.size(), kernels::kNormBlock) / kernels::kNormBlock * sizeof(double);
  const Region on_host = cell.host_sums.slice(offset, bytes);
  const Region sums = values.tier() == Tier::Host ? on_host : cell.device_sums.slice(offset, bytes);
  schedule_.add(SumSquares{values, sums});
  if (sums != on_host) schedule_.add(Move{sums, on_host});
  return on_host;
}

void GradientSchedule::total(std::size_t flat) {
  const Cells& cell = schedule_.map().cells[flat];
  schedule_.add(Total{cell.host_sums, cell.total});
}

void GradientSchedule::add_to_plane(std::size_t flat, const Array& addend,
                                    const std::vector<bool>& used, Norm norm) {
  updates_.run_use_of_gradient(flat);
  FlatState& state = flats_[flat];
  const Cells& cell = schedule_.map().cells[flat];
  const Array& plane = cell.gradient;
  const Side side = cell.accumulate_on;
  const bool plain_copy = !state.stored && plane.type == addend.type;
  if (plain_copy && norm == Norm::Now) measure(flat, 0, addend);
  for (const Extent& tile : schedule_.tiles(plane.size(), {plane.tier(), memory_of(side)})) {
    if (plain_copy) {
      schedule_.move(addend[tile], plane[tile], Staging::Gradient);
      continue;
    }
    const Workspace more = schedule_.bring(addend[tile], side, Staging::Gradient);
    const Workspace sum = state.stored ? schedule_.bring(plane[tile], side, Staging::Gradient)
                                       : schedule_.workspace(plane[tile], side, Staging::Gradient);
    schedule_.add(Accumulate{*sum, *more, state.stored ? static_cast<float>(state.factor) : 0});
    if (norm == Norm::Now) measure(flat, tile.first, *sum);
    schedule_.move(*sum, plane[tile], Staging::Gradient);
  }
  if (norm == Norm::Now) total(flat);
  merge(state.used, used);
  state.stored = true;
  state.factor = 1;
}

void GradientSchedule::clear(std::size_t flat, const std::vector<bool>& members, bool forget) {
  FlatState& state = flats_[flat];
  std::vector<double> factors(members.size(), 1);
  for (std::size_t member = 0; member < members.size(); ++member) {
    if (!members[member] || !state.used[member]) continue;
    factors[member] = 0;
    if (forget) state.used[member] = false;
  }
  if (!any_used(flat)) {
    state = {.used = state.used};
  } else if (std::ranges::count(factors, 0.0) > 0) {
    scale_members(flat, factors);
  }
}

void GradientSchedule::scale_in_plane(std::size_t flat, const std::vector<double>& factors,
                                      std::uint64_t start, Norm norm) {
  updates_.run_use_of_gradient(flat);
  const Cells& cell = schedule_.map().cells[flat];
  const Array& plane = cell.gradient;
  const Side side = cell.accumulate_on;
  for (const Extent& tile : schedule_.tiles(plane.size(), {plane.tier(), memory_of(side)})) {
    const Extent in_flat{start + tile.first, tile.count};
    const Workspace values = schedule_.bring(plane[tile], side, Staging::Gradient);
    bool changed = false;
    for (std::size_t member = 0; member < factors.size(); ++member) {
      const Extent part = in_flat.overlap(schedule_.layout().flat(flat).members[member].extent);
      if (factors[member] == 1 || part.count == 0) continue;
      const Array scaled = (*values)[{part.first - in_flat.first, part.count}];
      schedule_.add(Accumulate{scaled, {}, static_cast<float>(factors[member])});
      changed = true;
    }
    if (norm == Norm::Now) measure(flat, tile.first, *values);
    if (changed) schedule_.move(*values, plane[tile], Staging::Gradient);
  }
  if (norm == Norm::Now) total(flat);
}

void GradientSchedule::add_zeros(std::size_t flat, const std::vector<bool>& members) {
  // If any member of the flat has a gradient, the others are zeros already.
  if (any_used(flat)) return merge(flats_[flat].used, members);
  updates_.run_use_of_gradient(flat);
  const Cells& cell = schedule_.map().cells[flat];
  const Array shard = cell.shard_of(Plane::Gradient);
  const Side side = cell.accumulate_on;
  for (const Extent& tile : schedule_.tiles(shard.size(), {shard.tier(), memory_of(side)})) {
    const Workspace zeros = schedule_.workspace(shard[tile], side, Staging::Gradient);
    schedule_.clear(*zeros);
    measure(flat, tile.first, *zeros);
    schedule_.move(*zeros, shard[tile], Staging::Gradient);
  }
  total(flat);
  flats_[flat] = {.used = members, .stored = true, .reduced = true};
}

void GradientSchedule::multiply(double factor) {
  for (FlatState& state : flats_) {
    if (state.stored) state.factor *= factor;
  }
}

void GradientSchedule::multiply(std::size_t flat, const std::vector<double>& factors) {
  FlatState& state = flats_[flat];
  std::vector<double> of_used(factors.size(), 1);
  std::optional<double> common;
  bool alike = true;
  for (std::size_t member = 0; member < factors.size(); ++member) {
    if (!state.used[member]) continue;
    of_used[member] = factors[member];
    alike = alike && factors[member] == common.value_or(factors[member]);
    common = factors[member];
  }
  if (!common || (alike && *common == 1)) return;
  // A factor outlives `Reset::Zero`, so it must be one that leaves zeros as they are.
  if (alike && std::isnormal(*common) && takes_factor(flat)) {
    state.factor *= *common;
  } else {
    scale_members(flat, of_used);
  }
}

void GradientSchedule::measure_edited() {
  for (const std::size_t flat : std::exchange(edited_, {})) {
    if (!flats_[flat].stored) continue;
    const Cells& cell = schedule_.map().cells[flat];
    const Array shard = cell.shard_of(Plane::Gradient);
    const Side side = cell.accumulate_on;
    for (const Extent& tile : schedule_.tiles(shard.size(), {shard.tier(), memory_of(side)})) {
      const Workspace values = schedule_.bring(shard[tile], side, Staging::Gradient);
      measure(flat, tile.first, *values);
    }
    total(flat);
  }
}

bool GradientSchedule::any_used(std::size_t flat) const {
  return any_of(flats_[flat].used);
}

double GradientSchedule::scale(std::size_t flat) const {
  return flats_[flat].factor / schedule_.layout().ranks();
}

}  // namespace overspill::detail
