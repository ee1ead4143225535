#pragma once

#include "overspill/engine.h"
#include "src/schedule/schedules.h"

namespace overspill::detail {

/// Copies weights and moments, a tile at a time, between their tiers and the trainer's host memory.
class StateAccess {
 public:
  /// A job of one rank has no control channel.
  StateAccess(Schedules& schedules, Control* control);

  /// False until a load has succeeded, and again after one has failed halfway.
  bool has_weights() const { return has_weights_; }
  void set_has_weights(bool has_weights) { has_weights_ = has_weights; }

  void load(const WeightSource& source, std::span<const TensorId> from_rank_0);
  void read(TensorId id, Field field, DType dtype, std::span<std::byte> out, std::uint64_t first);
  void write(TensorId id, std::span<const std::byte> values);

  /// Before a step: clears the remainders that writes have marked. See Note [Edited weights].
  void settle_edits(std::span<const Group> groups);

  /// Zeroes the tensors' moments and step counts.
  void reset_moments(std::span<const TensorId> tensors);

  void write_moments(TensorId id, std::span<const float> first, std::span<const float> second,
                     std::uint64_t steps);

  /// Gets a tile's place in its plane, and its bytes in host memory.
  using TileUse = std::function<void(const Extent& tile, std::span<std::byte> bytes)>;

  /// A part of a plane, and what to do with each of its tiles.
  struct Scan {
    Array plane;
    Extent part;
    TileUse use;
  };

  /// Shows the parts in order, a tile at a time, while the next tiles are on their way.
  void scan(const std::vector<Scan>& parts);

  /// A scan of this rank's shard of a flat's plane, as the trainer is to see it.
  Scan with_edits(std::size_t flat, Plane plane, const Extent& part, const TileUse& use);

  /// Fills `out` with the elements `wanted` of a flat, on every rank. `read_mine` gets those in
  /// this rank's shard, counted from its start, and their place in `out`.
  void read_shards(std::size_t flat, const Extent& wanted, std::span<std::byte> out,
                   const TileUse& read_mine);

  /// Calls back to fill each tile of a plane, and writes the tile to the plane's tier.
  void overwrite(const Array& plane, const TileUse& fill);

  /// The same for a part of a plane's shard.
  void upload(const Array& plane, const Extent& part, const TileUse& fill);

  /// The tensor's place in this rank's shard.
  Extent own_part(Position at) const;

 private:
  /// Fills a tile from the source. For a tile of another rank `out` is empty, and this rank only
  /// takes part in the broadcasts.
  void fill(const Flat& flat, const Extent& tile, const WeightSource& source,
            const std::vector<bool>& shared, std::span<std::byte> out);

  /// These take and give extents of this rank's shard.
  void download(std::size_t flat, Plane plane, const Extent& part, void* out);
  std::vector<Extent> aligned_tiles(const Array& plane, const Extent& part) const;

  Schedules& s_;
  Control* control_;
  bool has_weights_ = false;
};

}  // namespace overspill::detail
