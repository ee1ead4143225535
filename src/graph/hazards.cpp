#include "src/graph/hazards.h"

#include <algorithm>
#include <bit>

namespace overspill::detail {

Hazards::Space::iterator Hazards::cut(Space& space, std::uint64_t at) {
  const auto next = space.lower_bound(at);
  if (next != space.end() && next->first == at) return next;
  return space.emplace_hint(next, at, next == space.begin() ? History{} : std::prev(next)->second);
}

std::vector<OpId> Hazards::record(OpId id, std::span<const Access> accesses) {
  std::vector<OpId> after;
  for (const auto& [region, writes] : accesses) {
    Space& space = spaces_[region.tier];
    const auto end = cut(space, region.offset + region.bytes);
    const auto begin = cut(space, region.offset);
    for (auto part = begin; part != end; ++part) {
      auto& [writer, readers] = part->second;
      if (writer) after.push_back(*writer);
      if (writes) {
        after.insert(after.end(), readers.begin(), readers.end());
        continue;
      }
      // Drop finished readers now and then. Frozen weights are never written, so their list would
      // otherwise grow without limit.
      if (readers.size() >= 8 && std::has_single_bit(readers.size())) {
        std::erase_if(readers, [&](OpId reader) { return reader != id && finished_(reader); });
      }
      readers.push_back(id);
    }
    if (writes) {
      begin->second = {id, {}};
      space.erase(std::next(begin), end);
    }
  }
  std::erase(after, id);
  std::sort(after.begin(), after.end());
  after.erase(std::unique(after.begin(), after.end()), after.end());
  return after;
}

}  // namespace overspill::detail
