#include "src/calls/passes.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace overspill::detail {

Passes::Passes(Schedules& schedules, Steps& steps, std::size_t most_leases)
    : s_(schedules), steps_(steps), most_leases_(most_leases) {
  s_.agreement.set_server(
      [this](const Request& chosen, const Requests& all) { serve(chosen, all); });
}

void Passes::require_not_updated(std::size_t unit, const char* what) const {
  const std::string& name = s_.layout.unit(unit).name;
  if (steps_.updated(unit)) {
    throw UsageError(fmt::format(
        "{} '{}' after its update inside this backward pass. Use a plain backward and step().",
        what, name));
  }
}

void Passes::describe(std::size_t flat, const Array& whole,
                      std::vector<DeviceTensor>& tensors) const {
  std::byte* start = s_.runtime.memory(whole.region).data();
  for (const auto& [id, extent] : s_.layout.flat(flat).members) {
    tensors[id.index] = {start + extent.first * whole.width(), extent.count, whole.dtype()};
  }
}

// Weights.

void Passes::gather(std::size_t unit) {
  if (!s_.weights.needs_gather(unit)) return;
  s_.agreement.request(request_for(Call::Gather, unit));
  s_.weights.gather(unit);
}

Passes::Fetched Passes::fetch(std::size_t unit, Stream stream) {
  require_not_updated(unit, "Something needs the old weights of");
  if (s_.weights.would_exceed(unit, most_leases_) || !s_.weights.load(unit)) {
    throw UsageError(fmt::format(
        "Cannot fetch '{}' while {} other units are on lease. Give one back, or merge the units.",
        s_.layout.unit(unit).name, most_leases_));
  }
  s_.schedule.set_caller(stream);
  s_.order.fetched(unit);
  const WeightSchedule::Pin pin = s_.weights.pin(unit);
  const std::optional<std::size_t> next =
      s_.prefetch([&](std::size_t other) { return !steps_.updated(other); });
  s_.update_queue.advance();
  gather(unit);
  if (next) gather(*next);

  Visit visit{.stream = stream, .unit = unit};
  for (const std::size_t flat : s_.layout.flats_of(unit)) {
    visit.reads.push_back(s_.weights.whole(pin, flat).region);
  }
  return {pin, s_.schedule.add(std::move(visit))};
}

std::vector<DeviceTensor> Passes::tensors(const Fetched& fetched) const {
  std::vector<DeviceTensor> tensors(s_.layout.unit(fetched.pin.unit).tensors.size());
  for (const std::size_t flat : s_.layout.flats_of(fetched.pin.unit)) {
    describe(flat, s_.weights.whole(fetched.pin, flat), tensors);
  }
  return tensors;
}

void Passes::give_back(const Fetched& fetched) {
  s_.weights.unpin(fetched.pin);
  s_.schedule.leave(fetched.visit);
}

// Gradients.

void Passes::require_no_open_gradients() const {
  if (open_) {
    throw UsageError(fmt::format("Submit or drop the lease on the gradients of '{}' first.",
                                 s_.layout.unit(open_->unit).name));
  }
}

void Passes::require_no_held_sum() const {
  if (held_) {
    throw UsageError(fmt::format("The gradients of '{}' are held. Call submit_held first.",
                                 s_.layout.unit(held_->unit).name));
  }
}

bool Passes::holds_gradient_of(TensorId id) const {
  return held_ && held_->unit == id.unit && held_->used.at(id.index);
}

/// A lease is overwritten, so it can be the sum only as the first term, and in the sum's type.
bool Passes::needs_slot_beside_sum(std::size_t unit) const {
  return (held_ && held_->unit == unit) ||
         std::ranges::any_of(s_.layout.trainable_flats_of(unit), [&](std::size_t flat) {
           const Cells& cell = s_.map.cells[flat];
           return cell.in_gradient_lease.type != cell.in_gradient_slot.type;
         });
}

std::unique_ptr<Passes::Open> Passes::take_sum(std::size_t unit) {
  if (held_) return std::move(held_);
  auto sum = std::make_unique<Open>(*s_.gradients, unit, false);
  for (const std::size_t flat : s_.layout.trainable_flats_of(unit)) {
    sum->places[flat] = s_.gradients->place_for_new(sum->slot.index(), flat);
  }
  return sum;
}

std::unique_ptr<Passes::Open> Passes::take_slot_beside_sum(std::size_t unit) {
  auto lease = std::make_unique<Open>(*s_.gradients, unit, true);
  const Region slot = s_.map.gradient_slots[lease->slot.index()];
  for (const std::size_t flat : s_.layout.trainable_flats_of(unit)) {
    lease->places[flat] = in_slot(s_.map.cells[flat].in_gradient_lease, slot);
  }
  return lease;
}

void Passes::visit(Open& open, Stream stream) {
  Visit visit{.stream = stream, .unit = open.unit, .adds = !open.used.empty()};
  for (const auto& [flat, place] : open.places) visit.writes.push_back(place.region);
  open.stream = stream;
  open.visit = s_.schedule.add(std::move(visit));
}

void Passes::open_gradients(std::size_t unit, Stream stream, bool copies) {
  require_not_updated(unit, "A gradient has come for");
  require_no_open_gradients();
  if (s_.layout.trainable_flats_of(unit).empty()) {
    throw UsageError(
        fmt::format("Unit '{}' is frozen, so it takes no gradients.", s_.layout.unit(unit).name));
  }
  const bool beside_sum = !copies && needs_slot_beside_sum(unit);
  if (beside_sum && s_.map.gradient_slots.count <= fewest_slots(s_.layout.ranks()).gradients) {
    throw UsageError(
        "The plan has no slot for a lease beside a group's sum. Submit from your own memory, or "
        "turn Workload::copies_gradients off.");
  }
  if (held_ && held_->unit != unit) submit_held();
  std::unique_ptr<Open> open = beside_sum ? take_slot_beside_sum(unit) : take_sum(unit);
  visit(*open, stream);
  open_ = std::move(open);
}

std::vector<DeviceTensor> Passes::tensors(const Open& open) const {
  std::vector<DeviceTensor> tensors(s_.layout.unit(open.unit).tensors.size());
  for (const auto& [flat, place] : open.places) describe(flat, place, tensors);
  return tensors;
}

std::vector<DeviceTensor> Passes::gradient_tensors() const {
  return tensors(*open_);
}

void Passes::drop_gradients() {
  if (const auto open = std::move(open_)) s_.schedule.leave(open->visit);
}

/// Adds the sources to the sum. Its first term also zeroes the padding and whatever has no
/// gradient.
void Passes::pack(Open& sum, const std::vector<bool>& used,
                  const std::vector<DeviceTensor>& sources) {
  const bool first = sum.used.empty();
  sum.used.resize(used.size());
  std::vector<kernels::Accumulation> pieces;
  for (const std::size_t index : s_.layout.trainable_flats_of(sum.unit)) {
    const Flat& flat = s_.layout.flat(index);
    const Array whole = sum.places.at(index);
    const auto add = [&](const Extent& part, const DeviceTensor& source) {
      if (part.count == 0 || (source.data == nullptr && !first)) return;
      void* place = s_.runtime.memory(whole[part].region).data();
      pieces.push_back(
          {place, source.data, part.count, first ? 0.0F : 1.0F, whole.dtype(), source.dtype});
    };
    const DeviceTensor zeros{.dtype = flat.dtype};
    std::uint64_t filled = 0;
    for (const auto& [id, extent] : flat.members) {
      if (!used[id.index]) continue;
      sum.used[id.index] = true;
      add({filled, extent.first - filled}, zeros);
      if (!sources.empty()) add(extent, sources[id.index]);
      filled = extent.end();
    }
    add({filled, flat.elements - filled}, zeros);
  }
  s_.runtime.pack(std::move(pieces), sum.stream);
}

void Passes::submit(const std::vector<bool>& used, std::span<const void* const> sources,
                    Submission submission) {
  std::unique_ptr<Open> sum = std::move(open_);
  if (sum->beside_sum) {
    const std::unique_ptr<Open> lease = std::exchange(sum, take_sum(sum->unit));
    visit(*sum, lease->stream);
    pack(*sum, used, tensors(*lease));
    s_.schedule.leave(lease->visit);
  } else {
    const std::vector<TensorSpec>& specs = s_.layout.unit(sum->unit).tensors;
    std::vector<DeviceTensor> given;
    for (std::size_t index = 0; index < sources.size(); ++index) {
      given.push_back({.data = const_cast<void*>(sources[index]), .dtype = specs[index].dtype});
    }
    pack(*sum, used, given);
  }
  s_.schedule.leave(sum->visit);
  s_.schedule.set_caller(sum->stream);
  steps_.note_submission();
  held_ = std::move(sum);
  if (submission != Submission::Hold || s_.map.lockstep == 1) submit_held(submission);
}

void Passes::submit_held(Submission submission) {
  const std::unique_ptr<Open> sum = std::move(held_);
  if (!sum) return;
  s_.schedule.set_caller(sum->stream);
  const bool last = submission == Submission::Last && steps_.in_backward();
  const std::optional<InSlot> final =
      s_.gradients->submit({sum->unit, sum->slot.index(), sum->places, sum->used, last},
                           [&](std::size_t flat, const std::vector<bool>& members) {
                             return steps_.consumes(flat, members);
                           });
  if (final) steps_.update_in_backward(sum->unit, *final);
}

// Other ranks. See Note [Ranks that diverge].

void Passes::serve(const Request& chosen, const Requests& all) {
  if (chosen.call == Call::Gather) return s_.weights.gather(chosen.unit);
  s_.gradients->serve(chosen.unit, all);
}

void Passes::end_forward(Stream stream) {
  s_.schedule.set_caller(stream);
  s_.agreement.request(request_for(Call::EndForward, 0));
  s_.runtime.fence(stream);
}

void Passes::end_backward(Stream stream) {
  submit_held();
  s_.schedule.set_caller(stream);
  steps_.meet_after_backward();
  s_.runtime.fence(stream);
}

}  // namespace overspill::detail
