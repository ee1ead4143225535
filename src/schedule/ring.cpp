#include "src/schedule/ring.h"

#include <utility>

namespace overspill::detail {

Workspace::Workspace(Ring& ring, const Array& tile) : ring_(&ring) {
  for (std::size_t tried = 0; tried < ring.pool_.count; ++tried) {
    index_ = ring.turn_++ % ring.pool_.count;
    if (ring.held_[index_]) continue;
    ring.held_[index_] = true;
    array_ = {ring.pool_[index_].slice(0, tile.region.bytes), tile.type};
    return;
  }
  throw Error("Internal error: the plan has too few staging buffers for one tile.");
}

Workspace::Workspace(Workspace&& other) noexcept
    : array_(other.array_), ring_(std::exchange(other.ring_, nullptr)), index_(other.index_) {}

Workspace::~Workspace() {
  if (ring_ != nullptr) ring_->held_[index_] = false;
}

}  // namespace overspill::detail
