#pragma once

#include <functional>
#include <map>

#include "src/graph/operation.h"

namespace overspill::detail {

/// Note [Ordering by address]
/// No code states a dependency. Each operation names the bytes that it reads and writes, and
/// waits for the earlier ones that conflict with it. The result is therefore that of running the
/// schedule one operation at a time, however buffers are reused. And since operations wait only
/// for earlier ones, and get their buffers when they are scheduled, they cannot deadlock.
class Hazards {
 public:
  using Finished = std::function<bool(OpId)>;

  explicit Hazards(Finished finished) : finished_(std::move(finished)) {}

  /// Records the accesses, and returns the operations that they must follow, in order.
  std::vector<OpId> record(OpId id, std::span<const Access> accesses);

 private:
  /// What last touched the bytes from its key up to the next key.
  struct History {
    std::optional<OpId> writer;
    std::vector<OpId> readers;
  };
  using Space = std::map<std::uint64_t, History>;

  static Space::iterator cut(Space& space, std::uint64_t at);

  Finished finished_;
  ByTier<Space> spaces_;
};

}  // namespace overspill::detail
