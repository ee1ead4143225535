#include "src/engine/passes.h"

#include <fmt/core.h>

#include <algorithm>

namespace overspill::detail {
namespace {

Request about(Call call, std::size_t unit, bool last = false, std::string payload = {}) {
  return {call, static_cast<std::uint32_t>(unit), last, {}, std::move(payload)};
}

/// The payloads of the ranks that asked for this.
std::vector<std::string> payloads_for(const Request& request, const Requests& all) {
  std::vector<std::string> payloads;
  for (const Request& other : all) {
    if (other.same_as(request)) payloads.push_back(other.payload);
  }
  return payloads;
}

}  // namespace

Passes::Passes(Context& context, Steps& steps, std::size_t most_leases)
    : c_(context), steps_(steps), most_leases_(most_leases) {
  c_.agreement.set_server(
      [this](const Request& chosen, const Requests& all) { serve(chosen, all); });
}

void Passes::require_not_updated(std::size_t unit, const char* what) const {
  const std::string& name = c_.layout.unit(unit).name;
  if (steps_.updated(unit)) {
    throw UsageError(fmt::format(
        "{} '{}' after its update inside this backward pass. Use a plain backward and step().",
        what, name));
  }
}

void Passes::describe(std::size_t flat, const Array& whole,
                      std::vector<DeviceTensor>& tensors) const {
  std::byte* start = c_.runtime.memory(whole.region).data();
  for (const auto& [id, extent] : c_.layout.flat(flat).members) {
    tensors[id.index] = {start + extent.first * size_of(whole.dtype), extent.count, whole.dtype};
  }
}

// Weights.

void Passes::gather(std::size_t unit) {
  if (!c_.weights.needs_gather(unit)) return;
  c_.agreement.request(about(Call::Gather, unit));
  c_.weights.gather(unit);
}

Passes::Fetched Passes::fetch(std::size_t unit, Stream stream) {
  require_not_updated(unit, "Something needs the old weights of");
  if (c_.weights.would_exceed(unit, most_leases_) || !c_.weights.load(unit)) {
    throw UsageError(fmt::format(
        "Cannot fetch '{}' while {} other units are on lease. Give one back, or merge the units.",
        c_.layout.unit(unit).name, most_leases_));
  }
  c_.schedule.set_caller(stream);
  c_.order.fetched(unit);
  const WeightSchedule::Pin pin = c_.weights.pin(unit);
  const std::optional<std::size_t> next =
      c_.prefetch([&](std::size_t other) { return !steps_.updated(other); });
  gather(unit);
  if (next) gather(*next);

  Visit visit{.stream = stream, .unit = unit};
  for (const std::size_t flat : c_.layout.flats_of(unit)) {
    visit.reads.push_back(c_.weights.whole(pin, flat).region);
  }
  return {pin, c_.schedule.add(std::move(visit))};
}

std::vector<DeviceTensor> Passes::tensors(const Fetched& fetched) const {
  std::vector<DeviceTensor> tensors(c_.layout.unit(fetched.pin.unit).tensors.size());
  for (const std::size_t flat : c_.layout.flats_of(fetched.pin.unit)) {
    describe(flat, c_.weights.whole(fetched.pin, flat), tensors);
  }
  return tensors;
}

void Passes::give_back(const Fetched& fetched) {
  c_.weights.unpin(fetched.pin);
  c_.schedule.leave(fetched.visit);
}

// Gradients.

void Passes::require_no_open_gradients() const {
  if (open_) {
    throw UsageError(fmt::format("Submit or drop the lease on the gradients of '{}' first.",
                                 c_.layout.unit(open_->unit).name));
  }
}

void Passes::open_gradients(std::size_t unit, Stream stream) {
  require_not_updated(unit, "A gradient has come for");
  require_no_open_gradients();
  if (c_.layout.trainable_flats_of(unit).empty()) {
    throw UsageError(
        fmt::format("Unit '{}' is frozen, so it takes no gradients.", c_.layout.unit(unit).name));
  }
  auto open = std::make_unique<Open>(c_.gradients, unit, stream);
  Visit visit{.stream = stream, .unit = unit};
  for (const std::size_t flat : c_.layout.trainable_flats_of(unit)) {
    visit.writes.push_back(c_.gradients.whole(open->slot.index(), flat).region);
  }
  open->visit = c_.schedule.add(std::move(visit));
  open_ = std::move(open);
}

std::vector<DeviceTensor> Passes::gradient_tensors() const {
  std::vector<DeviceTensor> tensors(c_.layout.unit(open_->unit).tensors.size());
  for (const std::size_t flat : c_.layout.trainable_flats_of(open_->unit)) {
    describe(flat, c_.gradients.whole(open_->slot.index(), flat), tensors);
  }
  return tensors;
}

void Passes::drop_gradients() {
  if (const auto open = std::move(open_)) c_.schedule.leave(open->visit);
}

/// Copies the sources in, and zeroes the padding and whatever has no gradient.
void Passes::pack(const Open& open, const std::vector<bool>& used,
                  std::span<const void* const> sources) {
  std::vector<kernels::Accumulation> pieces;
  for (const std::size_t index : c_.layout.trainable_flats_of(open.unit)) {
    const Flat& flat = c_.layout.flat(index);
    const Array whole = c_.gradients.whole(open.slot.index(), index);
    const auto fill = [&](const Extent& part, const void* source) {
      if (part.count == 0) return;
      void* place = c_.runtime.memory(whole[part].region).data();
      pieces.push_back({place, source, part.count, 0, whole.dtype, flat.dtype});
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
  c_.runtime.pack(std::move(pieces), open.stream);
}

std::vector<bool> Passes::members_of(std::size_t flat, const std::vector<bool>& by_tensor) const {
  std::vector<bool> flags;
  for (const Member& member : c_.layout.flat(flat).members)
    flags.push_back(by_tensor[member.id.index]);
  return flags;
}

void Passes::submit(const std::vector<bool>& used, std::span<const void* const> sources,
                    Submission submission) {
  const std::unique_ptr<Open> open = std::move(open_);
  pack(*open, used, sources);
  c_.schedule.leave(open->visit);
  c_.schedule.set_caller(open->stream);
  steps_.note_submission();
  const bool last = submission == Submission::Last && steps_.in_backward();
  if (c_.map.replicated.gradients) return keep_replica(*open, used, last);
  const Requests all =
      c_.agreement.request(about(Call::Reduce, open->unit, last, pack_flags(used)));
  reduce(open->unit, open->slot.index(), all);
}

void Passes::reduce(std::size_t unit, std::size_t slot, const Requests& all) {
  const Request asked = about(Call::Reduce, unit);
  const std::vector<bool> by_tensor =
      unite_flags(payloads_for(asked, all), c_.layout.unit(unit).tensors.size());
  const bool last = std::all_of(all.begin(), all.end(), [&](const Request& other) {
    return other.same_as(asked) && other.last;
  });
  std::map<std::size_t, Array> in_slot;
  for (const std::size_t flat : c_.layout.trainable_flats_of(unit)) {
    const std::vector<bool> used = members_of(flat, by_tensor);
    if (!any_of(used)) continue;
    const Array shard = c_.gradients.reduce(slot, flat);
    if (last && steps_.consumes(flat, used) && c_.gradients.is_whole_gradient(flat, shard)) {
      c_.gradients.pass_through(flat, shard, used);
      in_slot.emplace(flat, shard);
    } else {
      c_.gradients.accumulate(flat, shard, used);
    }
  }
  if (last) steps_.update_in_backward(unit, in_slot);
}

/// A replicated gradient adds up locally, and is reduced once: here if every rank is done with it.
void Passes::keep_replica(const Open& open, const std::vector<bool>& used, bool last) {
  const std::vector<std::size_t>& flats = c_.layout.trainable_flats_of(open.unit);
  std::vector<bool> held(used.size());
  for (const std::size_t flat : flats) {
    const std::vector<bool> members = members_of(flat, used);
    if (any_of(members)) {
      c_.gradients.accumulate(flat, c_.gradients.whole(open.slot.index(), flat), members);
    }
    for (std::size_t member = 0; member < members.size(); ++member) {
      held[c_.layout.flat(flat).members[member].id.index] = c_.gradients.used(flat)[member];
    }
  }
  if (!last) return;
  const Request vote = about(Call::Vote, open.unit, true, pack_flags(held));
  const std::vector<std::string> ayes = payloads_for(vote, c_.agreement.request(vote));
  if (std::ssize(ayes) < c_.layout.ranks()) return;
  held = unite_flags(ayes, held.size());
  for (const std::size_t flat : flats) {
    const std::vector<bool> members = members_of(flat, held);
    if (any_of(members)) c_.gradients.settle(flat, open.slot.index(), members);
  }
  steps_.update_in_backward(open.unit, {});
}

// Other ranks. See Note [Ranks that diverge].

void Passes::serve(const Request& chosen, const Requests& all) {
  if (chosen.call == Call::Gather) return c_.weights.gather(chosen.unit);
  const GradientSlot slot(c_.gradients);
  for (const std::size_t flat : c_.layout.trainable_flats_of(chosen.unit)) {
    c_.schedule.clear(c_.gradients.whole(slot.index(), flat));
  }
  reduce(chosen.unit, slot.index(), all);
}

void Passes::end_forward(Stream stream) {
  c_.schedule.set_caller(stream);
  c_.agreement.request(about(Call::EndForward, 0));
  c_.runtime.fence(stream);
}

void Passes::end_backward(Stream stream) {
  c_.schedule.set_caller(stream);
  c_.agreement.meet("the end of a backward pass");
  c_.runtime.fence(stream);
}

}  // namespace overspill::detail
