#include "src/schedule/fetch_order.h"

#include <algorithm>
#include <unordered_set>

namespace overspill::detail {

FetchOrder::FetchOrder(std::size_t units) : log_(kRemembered) {
  const auto last = static_cast<Entry>(units) - 1;
  append(kStep);
  for (Entry unit = 0; unit <= last; ++unit) append(unit);
  for (Entry unit = last - 1; unit >= 0; --unit) append(unit);
  append(kStep);
  cursor_ = 1;
}

void FetchOrder::append(Entry entry) {
  if (length_ > 0) after_pair_[{entry_at(length_ - 1), entry}] = length_ + 1;
  after_entry_[entry] = length_ + 1;
  log_[length_++ % kRemembered] = entry;
}

void FetchOrder::note(Entry entry) {
  const Entry previous = entry_at(length_ - 1);
  if (entry == previous) return;
  if (entry != kStep && remembers(cursor_) && entry_at(cursor_) == entry) {
    ++cursor_;
  } else {
    // After a step, always follow the latest step: the newer a pattern, the likelier it is.
    const auto pair = entry == kStep ? after_pair_.end() : after_pair_.find({previous, entry});
    cursor_ = pair != after_pair_.end() ? pair->second : after_entry_[entry];
  }
  append(entry);
}

std::vector<std::size_t> FetchOrder::upcoming(std::size_t count) const {
  constexpr std::uint64_t kFurthest = 64;
  std::vector<std::size_t> units;
  for (std::uint64_t at = cursor_; remembers(at) && at < cursor_ + kFurthest; ++at) {
    if (units.size() == count || entry_at(at) == kStep) break;
    const auto unit = static_cast<std::size_t>(entry_at(at));
    if (std::find(units.begin(), units.end(), unit) == units.end()) units.push_back(unit);
  }
  return units;
}

std::vector<std::size_t> FetchOrder::rest_of_step() const {
  std::vector<std::size_t> units;
  std::unordered_set<Entry> seen;
  for (std::uint64_t at = cursor_; remembers(at) && entry_at(at) != kStep; ++at) {
    if (seen.insert(entry_at(at)).second) units.push_back(static_cast<std::size_t>(entry_at(at)));
  }
  return units;
}

}  // namespace overspill::detail
