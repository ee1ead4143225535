#pragma once

#include "src/engine/hazards.h"

namespace overspill::detail {

/// Hands out a pool's buffers in turn. Reusing one too early costs a wait and nothing worse (see
/// Note [Ordering by address]), so it need only be as long as what one tile holds at once.
class Ring {
 public:
  explicit Ring(const Pool& pool) : pool_(pool) {}

  Region next();

 private:
  Pool pool_;
  std::size_t turn_ = 0;
};

/// Turns wishes about data into operations with their dependencies. It touches no memory.
class Schedule {
 public:
  Schedule(const Layout& layout, const MemoryMap& map, Runtime& runtime);

  const Layout& layout() const { return layout_; }
  const MemoryMap& map() const { return map_; }

  OpId add(Operation operation);
  void leave(OpId visit) { runtime_.leave(visit); }

  /// The stream of the trainer's current call, which collectives start after.
  void set_caller(Stream stream) { caller_ = stream; }
  void collective(Collective::Kind kind, const Array& whole, const Region& part = {});

  /// Copies between any two tiers, through `staging` where they are not neighbours.
  void move(const Array& from, const Array& to, Ring& staging, Urgency urgency = Urgency::Read);

  /// Where a tile can be worked on from `side`: its home if that is there, or else a buffer.
  Array workspace(const Array& home, Tier side, Ring& staging);

  /// The same, with the tile's contents.
  Array bring(const Array& home, Tier side, Ring& staging);

  void clear(const Array& array) { add(Accumulate{array, {}, 0}); }

  /// The pieces in which to work through `count` elements. Only staging calls for more than one.
  std::vector<Extent> tiles(std::uint64_t count, std::initializer_list<Tier> tiers) const;

 private:
  const Layout& layout_;
  const MemoryMap& map_;
  Runtime& runtime_;
  Hazards hazards_;
  Ring device_staging_;
  Stream caller_;
  OpId next_id_ = 0;
};

}  // namespace overspill::detail
