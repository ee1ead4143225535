#include "src/engine/gradient_schedule.h"

#include <algorithm>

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

GradientSchedule::GradientSchedule(Schedule& schedule, UpdateSchedule& updates)
    : schedule_(schedule),
      updates_(updates),
      replicated_(schedule.map().replicated.gradients),
      staging_(schedule.map().gradient_buffers),
      slot_taken_(schedule.map().gradient_slots.count) {
  for (const Flat& flat : schedule.layout().flats()) {
    flats_.emplace_back().used.resize(flat.members.size());
  }
}

std::size_t GradientSchedule::take_slot() {
  for (std::size_t tried = 0; tried < slot_taken_.size(); ++tried) {
    last_slot_ = (last_slot_ + 1) % slot_taken_.size();
    if (!slot_taken_[last_slot_]) {
      slot_taken_[last_slot_] = true;
      return last_slot_;
    }
  }
  throw Error("Internal error: no gradient slot is free.");
}

Array GradientSchedule::whole(std::size_t slot, std::size_t flat) const {
  return in_slot(schedule_.map().cells[flat].in_gradient_slot,
                 schedule_.map().gradient_slots[slot]);
}

Array GradientSchedule::reduce(std::size_t slot, std::size_t flat) {
  const Array all = whole(slot, flat);
  if (replicated_ || schedule_.layout().ranks() == 1) return all;
  schedule_.collective(Collective::Kind::ReduceScatter, all);
  return all[schedule_.map().cells[flat].shard];
}

void GradientSchedule::measure(std::size_t flat, std::uint64_t first, const Array& values) {
  const Cells& cell = schedule_.map().cells[flat];
  const std::uint64_t offset = first / kernels::kNormBlock * sizeof(double);
  const std::uint64_t bytes =
      round_up(values.size(), kernels::kNormBlock) / kernels::kNormBlock * sizeof(double);
  const Region on_host = cell.host_sums.slice(offset, bytes);
  const Region sums = values.tier() == Tier::Host ? on_host : cell.device_sums.slice(offset, bytes);
  schedule_.add(SumSquares{values, sums});
  if (sums != on_host) schedule_.add(Move{sums, on_host});
}

void GradientSchedule::total(std::size_t flat) {
  const Cells& cell = schedule_.map().cells[flat];
  schedule_.add(Total{cell.host_sums, cell.total});
}

bool GradientSchedule::is_whole_gradient(std::size_t flat, const Array& addend) const {
  const DType stored_as = schedule_.map().cells[flat].gradient.dtype;
  return !replicated_ && !flats_[flat].stored && size_of(stored_as) >= size_of(addend.dtype);
}

void GradientSchedule::pass_through(std::size_t flat, const Array& addend,
                                    const std::vector<bool>& used) {
  measure(flat, 0, addend);
  total(flat);
  flats_[flat] = {.used = used};
}

void GradientSchedule::accumulate(std::size_t flat, const Array& addend,
                                  const std::vector<bool>& used) {
  updates_.run(flat);  // It still needs the last step's gradient.
  reopen(flat);
  FlatState& state = flats_[flat];
  const Array& home = schedule_.map().cells[flat].gradient;
  const Tier side = home.tier() == Tier::Device ? Tier::Device : Tier::Host;
  const bool plain_copy = !state.stored && home.dtype == addend.dtype;
  if (plain_copy && !replicated_) measure(flat, 0, addend);
  for (const Extent& tile : schedule_.tiles(home.size(), {home.tier()})) {
    if (plain_copy) {
      schedule_.move(addend[tile], home[tile], staging_);
      continue;
    }
    const Array more = schedule_.bring(addend[tile], side, staging_);
    const Array sum = state.stored ? schedule_.bring(home[tile], side, staging_)
                                   : schedule_.workspace(home[tile], side, staging_);
    schedule_.add(Accumulate{sum, more, state.stored ? static_cast<float>(state.factor) : 0});
    if (!replicated_) measure(flat, tile.first, sum);
    schedule_.move(sum, home[tile], staging_);
  }
  if (!replicated_) total(flat);
  merge(state.used, used);
  state.stored = true;
  state.factor = 1;
}

bool GradientSchedule::unsettled(std::size_t flat) const {
  return replicated_ && flats_[flat].stored && !flats_[flat].settled;
}

void GradientSchedule::settle(std::size_t flat, std::size_t slot, const std::vector<bool>& used) {
  updates_.run(flat);
  reopen(flat);
  FlatState& state = flats_[flat];
  const Cells& cell = schedule_.map().cells[flat];
  const Array all = whole(slot, flat);
  schedule_.add(Accumulate{all, state.stored ? cell.gradient : Array{}, 0});
  schedule_.collective(schedule_.map().replicated.optimizer ? Collective::Kind::AllReduce
                                                            : Collective::Kind::ReduceScatter,
                       all);
  schedule_.add(Accumulate{cell.gradient_shard, all[cell.shard], 0});
  measure(flat, 0, cell.gradient_shard);
  total(flat);
  state = {.used = used, .stored = true, .settled = true};
}

/// Makes a settled plane a summand again: each rank keeps the sum in its own part, and zeros
/// elsewhere, so that the next reduction brings it back unchanged.
void GradientSchedule::reopen(std::size_t flat) {
  FlatState& state = flats_[flat];
  if (!state.settled) return;
  const Array& plane = schedule_.map().cells[flat].gradient;
  const std::uint64_t count = plane.size() / static_cast<std::uint64_t>(schedule_.layout().ranks());
  const Extent own{count * static_cast<std::uint64_t>(schedule_.map().rank), count};
  schedule_.clear(plane[{0, own.first}]);
  schedule_.clear(plane[{own.end(), plane.size() - own.end()}]);
  schedule_.add(Accumulate{plane[own], {}, static_cast<float>(state.factor)});
  state.settled = false;
  state.factor = 1;
}

void GradientSchedule::clear(std::size_t flat, const std::vector<bool>& members, bool forget) {
  FlatState& state = flats_[flat];
  std::vector<bool> affected(members.size());
  for (std::size_t member = 0; member < members.size(); ++member) {
    affected[member] = members[member] && state.used[member];
    if (affected[member] && forget) state.used[member] = false;
  }
  if (!any_used(flat)) {
    state = {.used = state.used};
  } else if (any_of(affected)) {
    zero_members(flat, affected);
  }
}

void GradientSchedule::zero_members(std::size_t flat, const std::vector<bool>& members) {
  updates_.run(flat);
  reopen(flat);
  const Cells& cell = schedule_.map().cells[flat];
  const Array& home = cell.gradient;
  const std::uint64_t start = replicated_ ? 0 : cell.shard.first;
  const Tier side = home.tier() == Tier::Device ? Tier::Device : Tier::Host;
  for (const Extent& tile : schedule_.tiles(home.size(), {home.tier()})) {
    const Extent in_flat{start + tile.first, tile.count};
    const Array values = schedule_.bring(home[tile], side, staging_);
    for (std::size_t member = 0; member < members.size(); ++member) {
      const Extent part = in_flat.overlap(schedule_.layout().flat(flat).members[member].extent);
      if (members[member] && part.count > 0) {
        schedule_.clear(values[{part.first - in_flat.first, part.count}]);
      }
    }
    if (!replicated_) measure(flat, tile.first, values);
    schedule_.move(values, home[tile], staging_);
  }
  if (!replicated_) total(flat);
}

void GradientSchedule::multiply(double factor) {
  for (FlatState& state : flats_) {
    if (state.stored) state.factor *= factor;
  }
}

bool GradientSchedule::any_used(std::size_t flat) const {
  return any_of(flats_[flat].used);
}

double GradientSchedule::scale(std::size_t flat) const {
  return flats_[flat].factor / schedule_.layout().ranks();
}

}  // namespace overspill::detail
