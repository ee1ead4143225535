#pragma once

#include <functional>

#include "src/state/missed_steps.h"
#include "src/state/planes.h"

namespace overspill::detail {

/// One plane of one flat.
struct FlatPlane {
  std::size_t flat = 0;
  TypedPlane plane;
};

/// All that a save or a load sees of a running engine, on one rank. Extents count elements from the
/// start of their flat.
class LiveState {
 public:
  /// Gets a tile's extent, and its bytes in host memory.
  using TileUse = std::function<void(const Extent& tile, std::span<std::byte> bytes)>;

  virtual ~LiveState() = default;

  virtual const Layout& layout() const = 0;
  virtual int rank() const = 0;
  virtual MomentType moments() const = 0;
  virtual Extent shard(std::size_t flat) const = 0;

  /// Calls `use(shard, part)` for each shard that holds a part of the tensor. The part counts from
  /// the tensor's start.
  template <typename Use>
  void for_each_shard(Position at, const Use& use) const {
    const Extent tensor = layout().flat(at.flat).members[at.member].extent;
    const std::uint64_t size = shard(at.flat).count;
    for (std::uint64_t first = tensor.first; first < tensor.end();) {
      const Extent part = tensor.overlap({first / size * size, size});
      use(first / size, Extent{first - tensor.first, part.count});
      first = part.end();
    }
  }

  /// Returns every rank's payload. Throws if the engine itself has failed.
  virtual std::vector<std::string> meet(const char* label, const std::string& payload) = 0;

  /// Throws UsageError unless the state is between steps, and then calls `finish_updates`.
  virtual void prepare_to_save() = 0;

  /// Schedules what the last step left pending. Every rank calls it.
  virtual void finish_updates() = 0;
  virtual bool has_moments(std::size_t flat) const = 0;
  virtual std::uint64_t step_count(Position at) const = 0;
  virtual MissedSteps& missed_steps(std::size_t flat) = 0;  ///< `restore` empties it.

  /// A part of this rank's shard, and what to do with each of its tiles.
  struct Scan {
    FlatPlane at;
    Extent part;
    TileUse use;
  };

  /// Shows the parts in order. It takes them all at once, so that it can read ahead across them.
  virtual void scan(std::span<const Scan> parts) = 0;

  /// Throws UsageError if the state cannot be replaced now.
  virtual void require_loadable() const = 0;
  virtual bool has_weights() const = 0;

  /// From here until `end_load`, the engine has no weights.
  virtual void begin_load() = 0;
  virtual void restore(std::size_t flat, std::vector<std::uint64_t> steps, bool has_moments) = 0;

  /// Calls back to fill each tile of this rank's shard.
  virtual void overwrite(const FlatPlane& at, const TileUse& fill) = 0;

  /// Waits until those tiles have been written to their tiers.
  virtual void flush() = 0;
  virtual void end_load() = 0;
};

}  // namespace overspill::detail
