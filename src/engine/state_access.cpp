#include "src/engine/state_access.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "kernels/element.h"

namespace overspill::detail {
namespace {

/// Bounds the temporary copies that conversions and broadcasts make.
constexpr std::uint64_t kChunkElements = std::uint64_t{1} << 21;

Extent relative_to(const Extent& origin, const Extent& part) {
  return {part.first - origin.first, part.count};
}

void store(std::span<const float> values, DType dtype, std::byte* out) {
  kernels::with_type(dtype, [&](auto element) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      kernels::narrow(values[i], element);
      std::memcpy(out + i * sizeof element, &element, sizeof element);
    }
  });
}

}  // namespace

StateAccess::StateAccess(Context& context, Control* control)
    : c_(context), control_(control), staging_(context.map.fetch_buffers) {}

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
    if (!sent || c_.map.rank == 0) source(member.id, part.first - member.extent.first, place);
    if (sent) control_->broadcast(place, 0);
  }
}

void StateAccess::load(const WeightSource& source, std::span<const TensorId> from_rank_0) {
  std::vector<std::vector<bool>> shared;
  for (const UnitSpec& unit : c_.layout.model()) shared.emplace_back(unit.tensors.size());
  std::size_t fingerprint = 0;
  for (const TensorId id : from_rank_0) {
    fingerprint += std::hash<std::string>{}(c_.layout.tensor(id).name);
    shared[id.unit][id.index] = control_ != nullptr;
  }
  c_.agreement.meet(fmt::format("load_weights (from rank 0: {:08x})", fingerprint & ~0U));
  for (std::size_t index = 0; index < c_.layout.flats().size(); ++index) {
    const Flat& flat = c_.layout.flat(index);
    const Cells& cell = c_.map.cells[index];
    for (const Extent& shard : Extent{0, flat.elements}.pieces(cell.shard.count)) {
      for (const Extent& tile : shard.pieces(c_.map.tile_elements)) {
        if (shard.first != cell.shard.first) {
          fill(flat, tile, source, shared[flat.unit], {});
          continue;
        }
        const Array home = cell.weight_shard[relative_to(shard, tile)];
        const Array buffer = c_.schedule.workspace(home, Tier::Host, staging_);
        c_.on_host({buffer.region, true},
                   [&](auto out) { fill(flat, tile, source, shared[flat.unit], out); });
        c_.schedule.move(buffer, home, staging_);
      }
    }
    c_.weights.invalidate(index);
  }
  c_.executor.drain();
  c_.agreement.meet("the end of load_weights");
}

std::vector<Extent> StateAccess::aligned_tiles(const Extent& part) const {
  const std::uint64_t first = part.first / Layout::kShardAlignment * Layout::kShardAlignment;
  return Extent{first, round_up(part.end(), Layout::kShardAlignment) - first}.pieces(
      c_.map.tile_elements);
}

void StateAccess::download(const Array& plane, const Extent& part, void* out) {
  const std::vector<Extent> tiles = aligned_tiles(part);
  std::vector<Array> near;
  for (std::size_t next = 0; next < tiles.size(); ++next) {
    while (near.size() < std::min(tiles.size(), next + c_.map.fetch_buffers.count)) {
      near.push_back(c_.schedule.bring(plane[tiles[near.size()]], Tier::Host, staging_));
    }
    const Extent wanted = part.overlap(tiles[next]);
    c_.on_host({near[next][relative_to(tiles[next], wanted)].region}, [&](auto bytes) {
      const std::uint64_t offset = (wanted.first - part.first) * size_of(plane.dtype);
      std::memcpy(static_cast<std::byte*>(out) + offset, bytes.data(), bytes.size());
    });
  }
}

void StateAccess::upload(const Array& plane, const Extent& part, const void* values) {
  for (const Extent& tile : aligned_tiles(part)) {
    const Extent given = part.overlap(tile);
    const Array near = given.count == tile.count
                           ? c_.schedule.workspace(plane[tile], Tier::Host, staging_)
                           : c_.schedule.bring(plane[tile], Tier::Host, staging_);
    c_.on_host({near[relative_to(tile, given)].region, true}, [&](auto bytes) {
      const std::uint64_t offset = (given.first - part.first) * size_of(plane.dtype);
      std::memcpy(bytes.data(), static_cast<const std::byte*>(values) + offset, bytes.size());
    });
    c_.schedule.move(near, plane[tile], staging_);
  }
}

void StateAccess::read_shard(std::size_t flat, Field field, const Extent& part, DType dtype,
                             std::byte* out) {
  const Cells& cell = c_.map.cells[flat];
  const bool has_moments = c_.updates.has_moments(flat);
  if (field != Field::Weight && !has_moments) {
    std::memset(out, 0, part.count * size_of(dtype));
    return;
  }
  const Array& moment = field == Field::ExpAvg ? cell.exp_avg : cell.exp_avg_sq;
  const Array& plane = field == Field::Weight ? cell.weight_shard : moment;
  if (plane.dtype == dtype) return download(plane, part, out);

  for (const Extent& chunk : part.pieces(kChunkElements)) {
    std::vector<float> values(chunk.count);
    if (plane.dtype == DType::Float32) {
      download(plane, chunk, values.data());
    } else {
      std::vector<BFloat16> weights(chunk.count);
      std::vector<std::int16_t> remainders(chunk.count);
      download(plane, chunk, weights.data());
      if (has_moments) download(cell.remainder, chunk, remainders.data());
      std::transform(weights.begin(), weights.end(), remainders.begin(), values.begin(),
                     kernels::join);
    }
    store(values, dtype, out + (chunk.first - part.first) * size_of(dtype));
  }
}

void StateAccess::read(TensorId id, Field field, DType dtype, std::span<std::byte> out,
                       std::uint64_t first) {
  const auto [flat, member] = c_.layout.position(id);
  const Extent tensor = c_.layout.flat(flat).members[member].extent;
  const std::string& name = c_.layout.tensor(id).name;
  const std::size_t width = size_of(dtype);
  if (out.size() % width != 0 || first > tensor.count ||
      out.size() / width > tensor.count - first) {
    throw ConfigError(fmt::format("'{}' has {} elements: {} bytes of {} from {} on are not in it.",
                                  name, tensor.count, out.size(), name_of(dtype), first));
  }
  c_.agreement.meet(fmt::format("reading '{}' (field {}, {} bytes of {} from {})", name,
                                static_cast<int>(field), out.size(), name_of(dtype), first));
  c_.updates.run(flat);
  const Extent wanted{tensor.first + first, out.size() / width};
  const auto place_of = [&](const Extent& part) {
    return out.subspan((part.first - wanted.first) * width, part.count * width);
  };
  const Extent shard = c_.map.cells[flat].shard;
  if (const Extent mine = wanted.overlap(shard); mine.count > 0) {
    read_shard(flat, field, relative_to(shard, mine), dtype, place_of(mine).data());
  }
  if (control_ == nullptr || c_.map.replicated.optimizer) return;
  c_.agreement.meet("the shards of a read");  // Brings word of a rank whose drive has just failed.
  for (int rank = 0; rank < control_->size(); ++rank) {
    const Extent theirs =
        wanted.overlap({shard.count * static_cast<std::uint64_t>(rank), shard.count});
    if (theirs.count > 0) control_->broadcast(place_of(theirs), rank);
  }
}

void StateAccess::write_shard(std::size_t flat, const Extent& part, const std::byte* values) {
  const Cells& cell = c_.map.cells[flat];
  // A master weight keeps its extra bits only where the weight stays the same.
  if (!cell.remainder.region.empty() && c_.updates.has_moments(flat)) {
    std::vector<BFloat16> old(part.count);
    std::vector<std::int16_t> remainders(part.count);
    download(cell.weight_shard, part, old.data());
    download(cell.remainder, part, remainders.data());
    for (std::size_t i = 0; i < old.size(); ++i) {
      if (std::memcmp(&old[i], values + i * sizeof old[i], sizeof old[i]) != 0) remainders[i] = 0;
    }
    upload(cell.remainder, part, remainders.data());
  }
  upload(cell.weight_shard, part, values);
}

void StateAccess::write(TensorId id, std::span<const std::byte> values) {
  const auto [flat, member] = c_.layout.position(id);
  const Extent tensor = c_.layout.flat(flat).members[member].extent;
  const TensorSpec& spec = c_.layout.tensor(id);
  const std::size_t width = size_of(spec.dtype);
  if (values.size() != tensor.count * width) {
    throw ConfigError(fmt::format("'{}' takes {} bytes of {}, not {}.", spec.name,
                                  tensor.count * width, name_of(spec.dtype), values.size()));
  }
  if (c_.weights.pinned(id.unit)) {
    throw UsageError(fmt::format("Give back the lease on '{}' before writing it.", spec.name));
  }
  c_.agreement.meet(fmt::format("writing '{}'", spec.name));
  c_.updates.run(flat);
  c_.updates.forget_read_ahead();
  c_.weights.invalidate(flat);
  const Extent shard = c_.map.cells[flat].shard;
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
