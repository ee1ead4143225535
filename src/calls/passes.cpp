#include "src/calls/passes.h"

#include <fmt/core.h>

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

void Passes::open_gradients(std::size_t unit, Stream stream) {
  require_not_updated(unit, "A gradient has come for");
  require_no_open_gradients();
  if (s_.layout.trainable_flats_of(unit).empty()) {
    throw UsageError(
        fmt::format("Unit '{}' is frozen, so it takes no gradients.", s_.layout.unit(unit).name));
  }
  auto open = std::make_unique<Open>(*s_.gradients, unit, stream);
  Visit visit{.stream = stream, .unit = unit};
  for (const std::size_t flat : s_.layout.trainable_flats_of(unit)) {
    open->places[flat] = s_.gradients->place_for_new(open->slot.index(), flat);
    visit.writes.push_back(open->places[flat].region);
  }
  open->visit = s_.schedule.add(std::move(visit));
  open_ = std::move(open);
}

std::vector<DeviceTensor> Passes::gradient_tensors() const {
  std::vector<DeviceTensor> tensors(s_.layout.unit(open_->unit).tensors.size());
  for (const auto& [flat, place] : open_->places) describe(flat, place, tensors);
  return tensors;
}

void Passes::drop_gradients() {
  if (const auto open = std::move(open_)) s_.schedule.leave(open->visit);
}

/// Copies the sources in, and zeroes the padding and whatever has no gradient.
void Passes::pack(const Open& open, const std::vector<bool>& used,
                  std::span<const void* const> sources) {
  std::vector<kernels::Accumulation> pieces;
  for (const std::size_t index : s_.layout.trainable_flats_of(open.unit)) {
    const Flat& flat = s_.layout.flat(index);
    const Array whole = open.places.at(index);
    const auto fill = [&](const Extent& part, const void* source) {
      if (part.count == 0) return;
      void* place = s_.runtime.memory(whole[part].region).data();
      pieces.push_back({place, source, part.count, 0, whole.dtype(), flat.dtype});
    };
    std::uint64_t filled = 0;
    for (const auto& [id, extent] : flat.members) {
      if (!used[id.index]) continue;
      fill({filled, extent.first - filled}, nullptr);
      if (!sources.empty()) fill(extent, sources[id.index]);
      filled = extent.end();
    }
    fill({filled, flat.elements - filled}, nullptr);
  }
  s_.runtime.pack(std::move(pieces), open.stream);
}

void Passes::submit(const std::vector<bool>& used, std::span<const void* const> sources,
                    Submission submission) {
  const std::unique_ptr<Open> open = std::move(open_);
  pack(*open, used, sources);
  s_.schedule.leave(open->visit);
  s_.schedule.set_caller(open->stream);
  steps_.note_submission();
  const bool last = submission == Submission::Last && steps_.in_backward();
  const std::optional<InSlot> final =
      s_.gradients->submit({open->unit, open->slot.index(), open->places, used, last},
                           [&](std::size_t flat, const std::vector<bool>& members) {
                             return steps_.consumes(flat, members);
                           });
  if (final) steps_.update_in_backward(open->unit, *final);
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
  s_.schedule.set_caller(stream);
  s_.agreement.meet("the end of a backward pass");
  s_.runtime.fence(stream);
}

}  // namespace overspill::detail
