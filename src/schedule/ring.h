#pragma once

#include "src/state/memory_map.h"

namespace overspill::detail {

/// Hands out a pool's buffers in turn. A buffer is free again as soon as its tile's operations have
/// been scheduled, since later ones wait for them (see Note [Ordering by address]).
class Ring {
 public:
  explicit Ring(const Pool& pool) : pool_(pool), held_(pool.count) {}

 private:
  friend class Workspace;

  Pool pool_;
  std::vector<bool> held_;
  std::size_t turn_ = 0;
};

/// The place where a tile is worked on: where it already is, or a buffer of a ring. No other
/// workspace gets that buffer while this one lives, so two operands can never share one.
class Workspace {
 public:
  explicit Workspace(const Array& in_place) : array_(in_place) {}

  /// A buffer for a copy of `tile`. Throws Error if the plan has made the ring too short.
  Workspace(Ring& ring, const Array& tile);

  Workspace(Workspace&& other) noexcept;
  Workspace& operator=(Workspace&&) = delete;
  ~Workspace();

  const Array& operator*() const& { return array_; }
  const Array& operator*() const&& = delete;
  const Array* operator->() const& { return &array_; }

 private:
  Array array_;
  Ring* ring_ = nullptr;
  std::size_t index_ = 0;
};

}  // namespace overspill::detail
