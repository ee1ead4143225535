#include "src/calls/whole_arrays.h"

#include <fmt/core.h>

#include <algorithm>

namespace overspill::detail {
namespace {

/// What direct I/O can move.
constexpr std::uint64_t kPage = 4096;

Plane plane_for(Part part) {
  constexpr std::array kByPart{Plane::Weight, Plane::Remainder, Plane::Gradient, Plane::ExpAvg,
                               Plane::ExpAvgSq};
  return kByPart.at(static_cast<std::size_t>(part));
}

Extent whole_pages(const Extent& bytes, std::uint64_t page = kPage) {
  const std::uint64_t first = bytes.first / page * page;
  return {first, round_up(bytes.end(), page) - first};
}

Extent from_start_of(const Extent& outer, const Extent& inner) {
  return {inner.first - outer.first, inner.count};
}

/// The deepest ring that the plan has.
Staging ring_for_writes(const MemoryMap& map) {
  const bool has_ring = map.drive_update_buffers.count + map.update_buffers.count > 0;
  return has_ring ? Staging::DriveUpdate : Staging::Fetch;
}

}  // namespace

std::vector<WholeArrays::Order> WholeArrays::orders_for(std::span<const WholeArray> arrays) const {
  std::map<std::pair<std::size_t, Plane>, Order> by_plane;
  for (const WholeArray& array : arrays) {
    const auto [flat, member] = s_.layout.position(array.tensor);
    const Cells& cell = s_.map.cells[flat];
    const Extent tensor = s_.layout.flat(flat).members[member].extent;
    const Plane plane = plane_for(array.part);
    const Array shard = cell.shard_of(plane);
    if (cell.gradient.empty() || shard.empty() || array.bytes > shard.bytes_of(tensor.count)) {
      throw ConfigError(fmt::format("'{}' is frozen, or its {} does not have {} bytes.",
                                    s_.layout.tensor(array.tensor).name, spec_of(plane).name,
                                    array.bytes));
    }
    Order& order = by_plane[{flat, plane}];
    order.flat = flat;
    order.shard = {shard.region, ElementType::UInt8};
    order.start = shard.bytes_of(cell.shard.first);
    order.pieces.push_back(
        {{shard.bytes_of(tensor.first), array.bytes}, static_cast<std::byte*>(array.memory)});
  }
  std::vector<Order> orders;
  orders.reserve(by_plane.size());
  for (auto& [key, order] : by_plane) orders.push_back(std::move(order));
  return orders;
}

void WholeArrays::prepare(const char* call, std::span<const WholeArray> arrays,
                          std::span<const WholeArray> next, Stream stream) {
  steps_.require_ready(call);
  steps_.require_no_leases(call);
  std::vector<WholeArray> all(arrays.begin(), arrays.end());
  all.insert(all.end(), next.begin(), next.end());
  std::string listing = std::to_string(arrays.size());
  for (const auto& [id, part, bytes, memory] : all) {
    listing += fmt::format(",{} {} {} {}", id.unit, id.index, static_cast<int>(part), bytes);
  }
  steps_.settle_counts();
  s_.schedule.set_caller(stream);
  s_.gradients->complete(
      fmt::format("{} (arrays {:08x})", call, std::hash<std::string>{}(listing) & ~0U));
  for (const WholeArray& array : all) {
    const auto [flat, member] = s_.layout.position(array.tensor);
    if (array.part == Part::Gradient && !s_.gradients->used(flat)[member]) {
      throw UsageError(fmt::format("'{}' has no gradient.", s_.layout.tensor(array.tensor).name));
    }
    s_.updates.open_state(flat);
  }
  if (s_.schedule.next_id() != next_id_) prefetched_.clear();
}

std::vector<Extent> WholeArrays::rounds(const Order& order) const {
  const std::uint64_t size = order.shard.size();
  std::uint64_t first = size;
  std::uint64_t end = 0;
  for (const Piece& piece : order.pieces) {
    if (piece.bytes.count == 0) continue;
    const std::uint64_t offset = piece.bytes.first % size;
    const bool in_one_shard = offset + piece.bytes.count <= size;
    first = std::min(first, in_one_shard ? offset : 0);
    end = std::max(end, in_one_shard ? offset + piece.bytes.count : size);
  }
  if (end == 0) return {};
  // Where each rank holds all of a plane, the all-reduce needs equal parts.
  const std::uint64_t page = kPage * static_cast<std::uint64_t>(s_.layout.ranks() / s_.map.shards);
  const std::uint64_t room = s_.map.gradient_slots[0].bytes / s_.map.shards;
  return whole_pages({first, end - first}, page).pieces(room / page * page);
}

template <typename Use>
void WholeArrays::for_own_memory(const Order& order, const Extent& round, const Use& use) const {
  for (std::uint64_t shard = 0; shard < static_cast<std::uint64_t>(s_.map.shards); ++shard) {
    const Extent in_plane{shard * order.shard.size() + round.first, round.count};
    for (const Piece& piece : order.pieces) {
      const Extent both = in_plane.overlap(piece.bytes);
      if (piece.memory == nullptr || both.count == 0) continue;
      use(shard * round.count + both.first - in_plane.first,
          piece.memory + (both.first - piece.bytes.first), both.count);
    }
  }
}

std::vector<Extent> WholeArrays::own_ranges(const Order& order, const Extent& range) const {
  const bool on_device = order.shard.tier() == Tier::Device;
  const std::uint64_t tile = on_device ? order.shard.size() : s_.map.tile_elements * sizeof(float);
  std::vector<Extent> ranges;
  for (const Piece& piece : order.pieces) {
    const Extent both = piece.bytes.overlap({order.start + range.first, range.count});
    if (both.count == 0) continue;
    const Extent mine{both.first - order.start, both.count};
    for (const Extent& cut : whole_pages(mine, tile).pieces(tile))
      ranges.push_back(cut.overlap(mine));
  }
  return ranges;
}

void WholeArrays::read(const Order& order, const Extent& range, const Array& to) {
  if (order.shard.tier() != Tier::Nvme) {
    return s_.schedule.move(order.shard[range], to, Staging::Fetch);
  }
  const auto early = prefetched_.find(order.shard[range].region.offset);
  if (early != prefetched_.end() && early->second.size() == range.count) {
    return s_.schedule.move(early->second, to, Staging::Fetch);
  }
  const Extent pages = whole_pages(range);
  const Workspace near = s_.schedule.bring(order.shard[pages], Side::Host, Staging::Fetch);
  s_.schedule.move((*near)[from_start_of(pages, range)], to, Staging::Fetch);
}

void WholeArrays::write(const Order& order, const Extent& range, const Array& from) {
  const Staging staging = ring_for_writes(s_.map);
  if (order.shard.tier() != Tier::Nvme) return s_.schedule.move(from, order.shard[range], staging);
  const Region stored = order.shard[range].region;
  std::erase_if(prefetched_, [&](const auto& entry) {
    return Extent{entry.first, entry.second.size()}.overlap({stored.offset, stored.bytes}).count >
           0;
  });
  const Extent pages = whole_pages(range);
  const Workspace near = s_.schedule.workspace(order.shard[pages], Side::Host, staging);
  for (const std::uint64_t edge : {range.first, range.end()}) {
    if (edge % kPage == 0) continue;
    const Extent shared = whole_pages({edge, 1});  // With the tensor's neighbour.
    s_.schedule.move(order.shard[shared], (*near)[from_start_of(pages, shared)], staging);
  }
  s_.schedule.move(from, (*near)[from_start_of(pages, range)], staging);
  s_.schedule.move(*near, order.shard[pages], staging);
}

void WholeArrays::prefetch(const std::vector<Order>& orders) {
  prefetched_.clear();
  const Pool& spare = s_.map.ahead_buffers;
  for (const Order& order : orders) {
    if (order.shard.tier() != Tier::Nvme) continue;
    s_.updates.forget_read_ahead();  // It uses the same buffers.
    for (const Extent& round : rounds(order)) {
      for (const Extent& range : own_ranges(order, round)) {
        if (prefetched_.size() == spare.count) return;
        const Extent pages = whole_pages(range);
        const Array buffer{spare[prefetched_.size()].slice(0, pages.count), ElementType::UInt8};
        s_.schedule.move(order.shard[pages], buffer, Staging::Fetch, Urgency::Update);
        prefetched_[order.shard[range].region.offset] = buffer[from_start_of(pages, range)];
      }
    }
  }
}

void WholeArrays::copy_out(std::span<const WholeArray> arrays, std::span<const WholeArray> next,
                           Stream stream) {
  const std::vector<Order> orders = orders_for(arrays);
  const std::vector<Order> next_orders = orders_for(next);
  prepare("copy_out", arrays, next, stream);
  const auto shards = static_cast<std::uint64_t>(s_.map.shards);
  for (const Order& order : orders) {
    for (const Extent& round : rounds(order)) {
      const GradientSlot slot(*s_.gradients);
      const Array all{s_.map.gradient_slots[slot.index()].slice(0, shards * round.count),
                      ElementType::UInt8};
      const Array own = all[{order.start / order.shard.size() * round.count, round.count}];
      for (const Extent& range : own_ranges(order, round)) {
        read(order, range, own[from_start_of(round, range)]);
      }
      if (shards > 1) s_.schedule.collective(Collective::Kind::AllGather, all, own.region);
      const OpId visit = s_.schedule.add(Visit{.reads = {all.region}, .stream = stream});
      const std::byte* start = s_.runtime.memory(all.region).data();
      for_own_memory(order, round, [&](std::uint64_t at, std::byte* memory, std::size_t bytes) {
        copy_(memory, start + at, bytes, stream);
      });
      s_.schedule.leave(visit);
    }
  }
  s_.runtime.fence(stream);
  prefetch(next_orders);
  next_id_ = s_.schedule.next_id();
}

void WholeArrays::copy_in(std::span<const WholeArray> arrays, Stream stream) {
  if (std::ranges::count(arrays, Part::Gradient, &WholeArray::part) > 0) {
    throw ConfigError("copy_in takes no gradients. Use write_gradient.");
  }
  const std::vector<Order> orders = orders_for(arrays);
  prepare("copy_in", arrays, {}, stream);
  s_.updates.forget_read_ahead();
  const auto shards = static_cast<std::uint64_t>(s_.map.shards);
  const bool alone = s_.layout.ranks() == 1;
  for (const Order& order : orders) {
    s_.weights.invalidate(order.flat);
    for (const Extent& round : rounds(order)) {
      const GradientSlot slot(*s_.gradients);
      const Array all{s_.map.gradient_slots[slot.index()].slice(0, shards * round.count),
                      ElementType::UInt8};
      const OpId visit = s_.schedule.add(Visit{.writes = {all.region}, .stream = stream});
      std::byte* start = s_.runtime.memory(all.region).data();
      if (!alone) {
        const std::size_t count = all.size() / sizeof(float);
        s_.runtime.pack({{start, nullptr, count, 0, DType::Float32, DType::Float32}}, stream);
      }
      for_own_memory(order, round, [&](std::uint64_t at, std::byte* memory, std::size_t bytes) {
        copy_(start + at, memory, bytes, stream);
      });
      s_.schedule.leave(visit);
      using Kind = Collective::Kind;
      if (!alone) s_.schedule.collective(shards > 1 ? Kind::ReduceScatter : Kind::AllReduce, all);
      const Array own = all[{order.start / order.shard.size() * round.count, round.count}];
      for (const Extent& range : own_ranges(order, round)) {
        write(order, range, own[from_start_of(round, range)]);
      }
    }
  }
  s_.runtime.fence(stream);
  next_id_ = s_.schedule.next_id();
}

}  // namespace overspill::detail
