#pragma once

#include "src/schedule/update_schedule.h"

namespace overspill::detail {

/// Gets a unit's newest weights, whole, into device memory: `load` brings this rank's shard,
/// and `gather` the others'. Slots keep their unit until they are needed for another.
class WeightSchedule {
 public:
  /// Keeps a unit where it is, for a lease.
  struct Pin {
    std::size_t unit = 0;
    std::optional<std::size_t> slot;
  };

  WeightSchedule(Schedule& schedule, UpdateSchedule& updates);

  /// Takes no slot that is pinned or holds one of `spared`. False if that leaves none.
  bool load(std::size_t unit, std::span<const std::size_t> spared = {});

  bool needs_gather(std::size_t unit) const;

  /// Loads the unit if need be, and all-gathers it. It does so even if this rank has the whole
  /// unit, since another rank may need this one's shard.
  void gather(std::size_t unit);

  /// The unit must be loaded.
  Pin pin(std::size_t unit);
  void unpin(const Pin& pin);
  Array whole(const Pin& pin, std::size_t flat) const;

  bool pinned(std::size_t unit) const { return pins_[unit] > 0; }
  bool any_pinned() const;

  /// Whether pinning this unit would leave more than `limit` slots pinned.
  bool would_exceed(std::size_t unit, std::size_t limit) const;

  /// This rank's shard of the flat, if a slot holds a current copy.
  std::optional<Array> copy_of_shard(std::size_t flat) const;

  /// The shard has changed or is about to, so every copy of it is out of date.
  void invalidate(std::size_t flat);

  std::uint64_t loads() const { return loads_; }

 private:
  struct Slot {
    std::optional<std::size_t> unit;
    bool gathered = false;
    std::size_t pins = 0;
    std::uint64_t last_use = 0;
  };

  std::optional<std::size_t> slot_of(std::size_t unit) const;
  std::optional<std::size_t> victim(std::span<const std::size_t> spared) const;
  void load_shard(std::size_t flat, const Array& to);
  bool gathers_from_home(std::size_t flat) const;

  Schedule& schedule_;
  UpdateSchedule& updates_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> pins_;  ///< By unit.
  std::vector<bool> stale_;        ///< By flat: other ranks' parts of a replicated plane are old.
  std::uint64_t clock_ = 0;
  std::uint64_t loads_ = 0;
};

}  // namespace overspill::detail
