#include "src/calls/state_access.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "src/state/field_reader.h"

namespace overspill::detail {
namespace {

Extent relative_to(const Extent& origin, const Extent& part) {
  return {part.first - origin.first, part.count};
}

/// Fills the tiles of `part` from values that begin where it does.
StateAccess::TileUse copying(const std::byte* values, const Extent& part) {
  return [=](const Extent& tile, std::span<std::byte> bytes) {
    const std::size_t width = bytes.size() / tile.count;
    std::memcpy(bytes.data(), values + (tile.first - part.first) * width, bytes.size());
  };
}

}  // namespace

StateAccess::StateAccess(Schedules& schedules, Control* control)
    : s_(schedules), control_(control) {}

void StateAccess::fill(const Flat& flat, const Extent& tile, const WeightSource& source,
                       const std::vector<bool>& shared, std::span<std::byte> out) {
  const std::size_t width = size_of(flat.dtype);
  std::fill(out.begin(), out.end(), std::byte{0});
  for (const Member& member : flat.members_in(tile)) {
    const Extent part = tile.overlap(member.extent);
    const bool sent = shared[member.id.index];
    if (part.count == 0 || (out.empty() && !sent)) continue;
    std::vector<std::byte> passing(out.empty() ? part.count * width : 0);
    const auto place = out.empty()
                           ? std::span(passing)
                           : out.subspan((part.first - tile.first) * width, part.count * width);
    if (!sent || s_.map.rank == 0) source(member.id, part.first - member.extent.first, place);
    if (sent) control_->broadcast(place, 0);
  }
}

void StateAccess::load(const WeightSource& source, std::span<const TensorId> from_rank_0) {
  std::vector<std::vector<bool>> shared;
  for (const UnitSpec& unit : s_.layout.model()) shared.emplace_back(unit.tensors.size());
  std::size_t fingerprint = 0;
  for (const TensorId id : from_rank_0) {
    fingerprint += std::hash<std::string>{}(s_.layout.tensor(id).name);
    shared[id.unit][id.index] = control_ != nullptr;
  }
  s_.agreement.meet(fmt::format("load_weights (from rank 0: {:08x})", fingerprint & ~0U));
  for (std::size_t index = 0; index < s_.layout.flats().size(); ++index) {
    const Flat& flat = s_.layout.flat(index);
    const Cells& cell = s_.map.cells[index];
    for (const Extent& shard : Extent{0, flat.elements}.pieces(cell.shard.count)) {
      if (shard.first == cell.shard.first) {
        overwrite(cell.shard_of(Plane::Weight), [&](const Extent& tile, std::span<std::byte> out) {
          fill(flat, {shard.first + tile.first, tile.count}, source, shared[flat.unit], out);
        });
        continue;
      }
      for (const Extent& tile : shard.pieces(s_.map.tile_elements)) {
        fill(flat, tile, source, shared[flat.unit], {});
      }
    }
    s_.updates.restore(index, std::vector<std::uint64_t>(flat.members.size()), false);
    s_.weights.invalidate(index);
  }
  s_.runtime.drain();
  s_.agreement.meet("the end of load_weights");
  has_weights_ = true;
}

std::vector<Extent> StateAccess::aligned_tiles(const Array& plane, const Extent& part) const {
  const std::uint64_t alignment = Layout::scaled(Layout::kShardAlignment, plane.width());
  const std::uint64_t first = part.first / alignment * alignment;
  return Extent{first, round_up(part.end(), alignment) - first}.pieces(s_.map.tile_elements);
}

void StateAccess::scan(const std::vector<Scan>& parts) {
  struct Coming {
    const Scan& whole;
    Extent tile;
    Workspace near;
  };
  std::deque<Coming> coming;
  const auto show_next = [&] {
    const Coming& next = coming.front();
    const Extent wanted = next.whole.part.overlap(next.tile);
    s_.on_host({(*next.near)[relative_to(next.tile, wanted)].region},
               [&](auto bytes) { next.whole.use(wanted, bytes); });
    coming.pop_front();
  };
  for (const Scan& whole : parts) {
    for (const Extent& tile : aligned_tiles(whole.plane, whole.part)) {
      if (coming.size() == s_.map.fetch_buffers.count) show_next();
      coming.push_back(
          {whole, tile, s_.schedule.bring(whole.plane[tile], Side::Host, Staging::Fetch)});
    }
  }
  while (!coming.empty()) show_next();
}

void StateAccess::overwrite(const Array& plane, const TileUse& fill) {
  for (const Extent& tile : aligned_tiles(plane, {0, plane.size()})) {
    const Workspace near = s_.schedule.workspace(plane[tile], Side::Host, Staging::Fetch);
    s_.on_host({near->region, true}, [&](auto out) { fill(tile, out); });
    s_.schedule.move(*near, plane[tile], Staging::Fetch);
  }
}

Extent StateAccess::own_part(Position at) const {
  const Extent shard = s_.map.cells[at.flat].shard;
  const Extent part = shard.overlap(s_.layout.flat(at.flat).members[at.member].extent);
  return part.count == 0 ? Extent{} : relative_to(shard, part);
}

StateAccess::Scan StateAccess::with_edits(std::size_t flat, Plane plane, const Extent& part,
                                          const TileUse& use) {
  const Array stored = s_.map.cells[flat].shard_of(plane);
  if (plane != Plane::Remainder || s_.updates.edits(flat).empty()) return {stored, part, use};
  const auto without_edited = [this, flat, use](const Extent& tile, std::span<std::byte> bytes) {
    std::vector<std::int16_t> remainders(tile.count);
    std::memcpy(remainders.data(), bytes.data(), bytes.size());
    for (const auto& [member, edit] : s_.updates.edits(flat)) {
      const Extent own = own_part({flat, member});
      const Extent both = own.overlap(tile);
      for (std::uint64_t i = both.first; i < both.end(); ++i) {
        if (edit.changed[i - own.first]) remainders[i - tile.first] = 0;
      }
    }
    use(tile, std::as_writable_bytes(std::span(remainders)));
  };
  return {stored, part, without_edited};
}

void StateAccess::download(std::size_t flat, Plane plane, const Extent& part, void* out) {
  const auto copy_out = [&](const Extent& tile, std::span<std::byte> bytes) {
    const std::uint64_t offset = s_.map.cells[flat][plane].bytes_of(tile.first - part.first);
    std::memcpy(static_cast<std::byte*>(out) + offset, bytes.data(), bytes.size());
  };
  scan({with_edits(flat, plane, part, copy_out)});
}

void StateAccess::upload(const Array& plane, const Extent& part, const TileUse& fill) {
  for (const Extent& tile : aligned_tiles(plane, part)) {
    const Extent given = part.overlap(tile);
    const Workspace near = given.count == tile.count
                               ? s_.schedule.workspace(plane[tile], Side::Host, Staging::Fetch)
                               : s_.schedule.bring(plane[tile], Side::Host, Staging::Fetch);
    s_.on_host({(*near)[relative_to(tile, given)].region, true},
               [&](auto bytes) { fill(given, bytes); });
    s_.schedule.move(*near, plane[tile], Staging::Fetch);
  }
}

void StateAccess::read(TensorId id, Field field, DType dtype, std::span<std::byte> out,
                       std::uint64_t first) {
  const auto [flat, member] = s_.layout.position(id);
  const Extent tensor = s_.layout.flat(flat).members[member].extent;
  const std::string& name = s_.layout.tensor(id).name;
  const Extent part = part_to_read(s_.layout.tensor(id), dtype, out.size(), first);
  s_.agreement.meet(fmt::format("reading '{}' (field {}, {} bytes of {} from {})", name,
                                static_cast<int>(field), out.size(), name_of(dtype), first));
  s_.updates.run(flat);
  const FlatKind stored{s_.layout.flat(flat).dtype,
                        s_.updates.has_moments(flat),
                        {},
                        s_.map.moments,
                        s_.layout.flat(flat).moment_count};
  const PlaneSource source = [&, flat = flat](Plane plane, const Extent& chunk, void* values) {
    download(flat, plane, chunk, values);
  };
  read_shards(flat, {tensor.first + part.first, part.count}, out,
              [&](const Extent& mine, std::span<std::byte> place) {
                read_field(field, stored, mine, dtype, place.data(), source);
              });
}

void StateAccess::read_shards(std::size_t flat, const Extent& wanted, std::span<std::byte> out,
                              const TileUse& read_mine) {
  const auto place_of = [&](const Extent& piece) {
    const std::size_t width = out.size() / wanted.count;
    return out.subspan((piece.first - wanted.first) * width, piece.count * width);
  };
  const Extent shard = s_.map.cells[flat].shard;
  if (const Extent mine = wanted.overlap(shard); mine.count > 0) {
    read_mine(relative_to(shard, mine), place_of(mine));
  }
  if (s_.map.shards == 1) return;
  s_.agreement.meet("the shards of a read");  // Brings word of a rank whose drive has just failed.
  for (int rank = 0; rank < control_->size(); ++rank) {
    const Extent theirs =
        wanted.overlap({shard.count * static_cast<std::uint64_t>(rank), shard.count});
    if (theirs.count > 0) control_->broadcast(place_of(theirs), rank);
  }
}

void StateAccess::write(TensorId id, std::span<const std::byte> values) {
  const auto [flat, member] = s_.layout.position(id);
  const Extent tensor = s_.layout.flat(flat).members[member].extent;
  const TensorSpec& spec = s_.layout.tensor(id);
  const std::size_t width = size_of(spec.dtype);
  if (values.size() != tensor.count * width) {
    throw ConfigError(fmt::format("'{}' takes {} bytes of {}, not {}.", spec.name,
                                  tensor.count * width, name_of(spec.dtype), values.size()));
  }
  if (s_.weights.pinned(id.unit)) {
    throw UsageError(fmt::format("Give back the lease on '{}' before writing it.", spec.name));
  }
  s_.agreement.meet(fmt::format("writing '{}'", spec.name));
  s_.updates.run(flat);
  s_.updates.forget_read_ahead();
  s_.weights.invalidate(flat);
  const Cells& cell = s_.map.cells[flat];
  const Extent own = own_part({flat, member});
  const bool has_remainders = !cell.remainder.empty() && s_.updates.has_moments(flat);
  auto earlier = s_.updates.edits(flat).extract(member);
  WeightEdit edit = earlier ? std::move(earlier.mapped()) : WeightEdit{};
  edit.changed.resize(has_remainders ? own.count : 0);
  std::uint64_t hash_after = 0;
  for (const Extent& chunk : tensor.pieces(kChunkElements)) {
    const auto given = values.subspan((chunk.first - tensor.first) * width, chunk.count * width);
    std::vector<std::byte> agreed(given.begin(), given.end());
    if (control_ != nullptr) control_->broadcast(agreed, 0);
    const Extent in_flat = chunk.overlap(cell.shard);
    if (in_flat.count == 0) continue;
    const Extent mine = relative_to(cell.shard, in_flat);
    const std::byte* fresh = &agreed[(in_flat.first - chunk.first) * width];
    if (has_remainders) {
      std::vector<BFloat16> old(mine.count);
      download(flat, Plane::Weight, mine, old.data());
      for (std::size_t i = 0; i < old.size(); ++i) {
        if (std::memcmp(&old[i], fresh + i * sizeof old[i], sizeof old[i]) == 0) continue;
        edit.changed[mine.first - own.first + i] = true;
      }
      if (!earlier) edit.hash_before = XXH64(old.data(), mine.count * width, edit.hash_before);
      hash_after = XXH64(fresh, mine.count * width, hash_after);
    }
    upload(cell.shard_of(Plane::Weight), mine, copying(fresh, mine));
  }
  if (hash_after != edit.hash_before) s_.updates.edits(flat).emplace(member, std::move(edit));
}

void StateAccess::settle_edits(std::span<const Group> groups) {
  for (const Group& group : groups) {
    for (const TensorId id : group.tensors) {
      const Position at = s_.layout.position(id);
      if (!s_.updates.edits(at.flat).contains(at.member)) continue;
      s_.updates.forget_read_ahead();
      for (const Extent& chunk : own_part(at).pieces(kChunkElements)) {
        std::vector<std::byte> remainders(chunk.count * sizeof(std::int16_t));
        download(at.flat, Plane::Remainder, chunk, remainders.data());
        upload(s_.map.cells[at.flat].remainder, chunk, copying(remainders.data(), chunk));
      }
      s_.updates.edits(at.flat).erase(at.member);
    }
  }
}

void StateAccess::reset_moments(std::span<const TensorId> tensors) {
  std::size_t fingerprint = 0;
  for (const TensorId id : tensors)
    fingerprint += std::hash<std::string>{}(s_.layout.tensor(id).name);
  s_.agreement.meet(fmt::format("a reset of the optimizer (tensors {:08x})", fingerprint & ~0U));
  s_.updates.forget_read_ahead();
  for (const TensorId id : tensors) {
    const Position at = s_.layout.position(id);
    if (s_.updates.step_count(at) == 0) continue;
    s_.updates.run(at.flat);
    s_.updates.set_step_count(at, 0);
    // With the padding, since the int8 moments of a block share their scales.
    Extent own = own_part(at);
    own.count = round_up(own.count, Layout::kTensorAlignment);
    for (const PlaneSpec& spec : kPlanes) {
      const Array& plane = s_.map.cells[at.flat][spec.plane];
      if (!spec.is_moment || plane.empty() || own.count == 0) continue;
      upload(plane, own, [](auto&, auto bytes) { std::ranges::fill(bytes, std::byte{0}); });
    }
  }
}

void StateAccess::write_moments(TensorId id, std::span<const float> first,
                                std::span<const float> second, std::uint64_t steps) {
  const Position at = s_.layout.position(id);
  const TensorSpec& tensor = s_.layout.tensor(id);
  const Flat& flat = s_.layout.flat(at.flat);
  const auto fits = [&](auto values) {
    return values.empty() || values.size() == tensor.elements();
  };
  if (!tensor.trainable || !fits(first) || !fits(second) ||
      (flat.moment_count < 2 && !second.empty())) {
    throw ConfigError(fmt::format(
        "'{}' has no room for these moments: it is frozen, has another size, or has one moment.",
        tensor.name));
  }
  s_.agreement.meet(fmt::format("writing the moments of '{}' at step {}", tensor.name, steps));
  s_.updates.open_state(at.flat);
  s_.updates.forget_read_ahead();
  s_.updates.set_step_count(at, steps);
  const Cells& cell = s_.map.cells[at.flat];
  static constexpr std::array<float, kernels::kMomentBlock> kZeros{};
  for (const PlaneSpec& spec : kPlanes) {
    const Array& plane = cell[spec.plane];
    if (!spec.is_moment || plane.empty()) continue;
    upload(plane, own_part(at), [&](const Extent& tile, std::span<std::byte> out) {
      for (const Extent& block : tile.pieces(kernels::kMomentBlock)) {
        const auto element = cell.shard.first + block.first - flat.members[at.member].extent.first;
        const auto from = [&](auto values) {
          return values.empty() ? kZeros.data() : &values[element];
        };
        encode_moments({spec.plane, spec.role, plane.type}, from(first), from(second), block.count,
                       rounding_seed(tensor, steps, element),
                       &out[plane.bytes_of(block.first - tile.first)]);
      }
    });
  }
}

}  // namespace overspill::detail
