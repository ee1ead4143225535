#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

namespace overspill::detail {

/// How many of a tensor's steps each of its shards has skipped, within one flat.
///
/// Inside backward, each shard takes or skips its update by its own norm. Adam's bias correction
/// must then use the shard's own count. Every rank has the whole table, which is usually empty.
class MissedSteps {
 public:
  std::uint64_t of(std::size_t member, std::size_t shard) const {
    const auto found = counts_.find({member, shard});
    return found == counts_.end() ? 0 : found->second;
  }

  void add(std::size_t member, std::size_t shard, std::uint64_t steps) {
    if (steps > 0) counts_[{member, shard}] += steps;
  }

  void forget(std::size_t member) {
    std::erase_if(counts_, [&](const auto& entry) { return entry.first.first == member; });
  }

 private:
  std::map<std::pair<std::size_t, std::size_t>, std::uint64_t> counts_;
};

}  // namespace overspill::detail
