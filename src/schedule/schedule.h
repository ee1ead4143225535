#pragma once

#include "src/graph/hazards.h"
#include "src/schedule/ring.h"

namespace overspill::detail {

/// Each kind of traffic has its own ring of host buffers, so that none waits behind another.
enum class Staging : std::uint8_t { Fetch, Gradient, Update, DriveUpdate, Activations };

/// Numbers operations, finds their dependencies, and hands them to the runtime. It touches no
/// memory.
class Schedule {
 public:
  Schedule(const Layout& layout, const MemoryMap& map, Runtime& runtime);

  const Layout& layout() const { return layout_; }
  const MemoryMap& map() const { return map_; }

  OpId add(Operation operation);
  OpId next_id() const { return next_id_; }
  void leave(OpId visit) { runtime_.leave(visit); }

  /// The stream of the trainer's current call, which collectives start after.
  void set_caller(Stream stream) { caller_ = stream; }
  void collective(Collective::Kind kind, const Array& whole, const Region& part = {});

  /// Copies between any two tiers, through `staging` where they are not neighbours.
  void move(const Array& from, const Array& to, Staging staging, Urgency urgency = Urgency::Normal);

  /// A place for a tile on that side, with undefined contents unless the tile is there already.
  Workspace workspace(const Array& tile, Side side, Staging staging);

  /// The same, with the tile's contents.
  Workspace bring(const Array& tile, Side side, Staging staging, Urgency urgency = Urgency::Normal);

  void clear(const Array& array);

  /// Cuts `count` elements into tiles. Work whose operands are all on the device stays whole.
  std::vector<Extent> tiles(std::uint64_t count, const std::vector<Tier>& tiers) const;

 private:
  const Layout& layout_;
  const MemoryMap& map_;
  Runtime& runtime_;
  Hazards hazards_;
  Ring device_ring_;
  std::array<Ring, 5> host_rings_;  // By `Staging`.
  Stream caller_;
  OpId next_id_ = 0;
};

}  // namespace overspill::detail
