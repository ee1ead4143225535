#include "src/schedule/state_access.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "src/state/field_reader.h"

namespace overspill::detail {
namespace {

Extent relative_to(const Extent& origin, const Extent& part) {
  return {part.first - origin.first, part.count};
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

void StateAccess::scan(const Array& plane, const Extent& part, const TileUse& use) {
  const std::vector<Extent> tiles = aligned_tiles(plane, part);
  std::deque<Workspace> near;
  for (std::size_t next = 0; next < tiles.size(); ++next, near.pop_front()) {
    while (near.size() < std::min(tiles.size() - next, s_.map.fetch_buffers.count)) {
      near.push_back(
          s_.schedule.bring(plane[tiles[next + near.size()]], Side::Host, Staging::Fetch));
    }
    const Extent wanted = part.overlap(tiles[next]);
    s_.on_host({(*near.front())[relative_to(tiles[next], wanted)].region},
               [&](auto bytes) { use(wanted, bytes); });
  }
}

void StateAccess::overwrite(const Array& plane, const TileUse& fill) {
  for (const Extent& tile : aligned_tiles(plane, {0, plane.size()})) {
    const Workspace near = s_.schedule.workspace(plane[tile], Side::Host, Staging::Fetch);
    s_.on_host({near->region, true}, [&](auto out) { fill(tile, out); });
    s_.schedule.move(*near, plane[tile], Staging::Fetch);
  }
}

void StateAccess::download(const Array& plane, const Extent& part, void* out) {
  scan(plane, part, [&](const Extent& tile, std::span<std::byte> bytes) {
    const std::uint64_t offset = plane.bytes_of(tile.first - part.first);
    std::memcpy(static_cast<std::byte*>(out) + offset, bytes.data(), bytes.size());
  });
}

void StateAccess::upload(const Array& plane, const Extent& part, const void* values) {
  for (const Extent& tile : aligned_tiles(plane, part)) {
    const Extent given = part.overlap(tile);
    const Workspace near = given.count == tile.count
                               ? s_.schedule.workspace(plane[tile], Side::Host, Staging::Fetch)
                               : s_.schedule.bring(plane[tile], Side::Host, Staging::Fetch);
    s_.on_host({(*near)[relative_to(tile, given)].region, true}, [&](auto bytes) {
      const std::uint64_t offset = plane.bytes_of(given.first - part.first);
      std::memcpy(bytes.data(), static_cast<const std::byte*>(values) + offset, bytes.size());
    });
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
  const FlatKind stored{
      s_.layout.flat(flat).dtype, s_.updates.has_moments(flat), {}, s_.map.moments};
  const PlaneSource source = [&, flat = flat](Plane plane, const Extent& chunk, void* values) {
    download(s_.map.cells[flat].shard_of(plane), chunk, values);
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

void StateAccess::write_shard(std::size_t flat, const Extent& part, const std::byte* values) {
  const Cells& cell = s_.map.cells[flat];
  // A master weight keeps its extra bits only where the weight stays the same.
  if (!cell.remainder.empty() && s_.updates.has_moments(flat)) {
    std::vector<BFloat16> old(part.count);
    std::vector<std::int16_t> remainders(part.count);
    download(cell.shard_of(Plane::Weight), part, old.data());
    download(cell.remainder, part, remainders.data());
    for (std::size_t i = 0; i < old.size(); ++i) {
      if (std::memcmp(&old[i], values + i * sizeof old[i], sizeof old[i]) != 0) remainders[i] = 0;
    }
    upload(cell.remainder, part, remainders.data());
  }
  upload(cell.shard_of(Plane::Weight), part, values);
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
  const Extent shard = s_.map.cells[flat].shard;
  for (const Extent& chunk : tensor.pieces(kChunkElements)) {
    const auto given = values.subspan((chunk.first - tensor.first) * width, chunk.count * width);
    std::vector<std::byte> agreed(given.begin(), given.end());
    if (control_ != nullptr) control_->broadcast(agreed, 0);
    if (const Extent mine = chunk.overlap(shard); mine.count > 0) {
      write_shard(flat, relative_to(shard, mine), &agreed[(mine.first - chunk.first) * width]);
    }
  }
}

}  // namespace overspill::detail
