#pragma once

#include "src/calls/steps.h"

namespace overspill::detail {

/// Moves a tensor's arrays between the ranks' shards and one rank's device memory.
///
/// A gradient slot is idle between backward and the next forward, so the bytes pass through one, in
/// as many rounds as they need. They go out by an all-gather. They come back by a sum of bytes, to
/// which all other ranks add zeros, so that every bit pattern survives.
class WholeArrays {
 public:
  using Copy = std::function<void(void* to, const void* from, std::size_t bytes, Stream stream)>;

  WholeArrays(Schedules& schedules, Steps& steps, Copy copy)
      : s_(schedules), steps_(steps), copy_(std::move(copy)) {}

  void copy_out(std::span<const WholeArray> arrays, std::span<const WholeArray> next,
                Stream stream);
  void copy_in(std::span<const WholeArray> arrays, Stream stream);

 private:
  /// An array's bytes in its flat's plane.
  struct Piece {
    Extent bytes;
    std::byte* memory;
  };

  /// What is wanted of one plane of one flat.
  struct Order {
    std::size_t flat = 0;
    Array shard;              ///< This rank's, as bytes.
    std::uint64_t start = 0;  ///< Where that is in the plane.
    std::vector<Piece> pieces;
  };

  std::vector<Order> orders_for(std::span<const WholeArray> arrays) const;

  /// Meets the other ranks, and brings the planes of both lists up to date.
  void prepare(const char* call, std::span<const WholeArray> arrays,
               std::span<const WholeArray> next, Stream stream);

  /// The ranges of a shard that pass through the slot together, the same for all shards.
  std::vector<Extent> rounds(const Order& order) const;

  /// Calls `use(offset in the slot, memory, bytes)` for what this rank has memory for in a round.
  template <typename Use>
  void for_own_memory(const Order& order, const Extent& round, const Use& use) const;

  /// What this rank's shard has of the pieces within `range`, cut at the ends of tiles.
  std::vector<Extent> own_ranges(const Order& order, const Extent& range) const;

  void read(const Order& order, const Extent& range, const Array& to);
  void write(const Order& order, const Extent& range, const Array& from);
  void prefetch(const std::vector<Order>& orders);

  Schedules& s_;
  Steps& steps_;
  Copy copy_;
  std::map<std::uint64_t, Array> prefetched_;  ///< By offset on NVMe.
  OpId next_id_ = 0;  ///< Any other operation since the last call may have outdated those.
};

}  // namespace overspill::detail
