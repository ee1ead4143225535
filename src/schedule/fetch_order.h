#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace overspill::detail {

/// Predicts fetches by replaying the log of earlier ones. When a guess is wrong, it goes on from
/// the last time that the same two fetches came in a row, so it finds its way back after an
/// evaluation, a skipped unit or a change in the number of micro-batches.
class FetchOrder {
 public:
  /// The first guess is every unit forwards, then backwards.
  explicit FetchOrder(std::size_t units);

  void fetched(std::size_t unit) { note(static_cast<Entry>(unit)); }
  void stepped() { note(kStep); }

  /// Up to `count` different units that are expected next, and before the next step.
  std::vector<std::size_t> upcoming(std::size_t count) const;

  /// Every unit that is expected before the next step, in the order of their first fetches.
  std::vector<std::size_t> rest_of_step() const;

 private:
  using Entry = std::int32_t;
  static constexpr Entry kStep = -1;
  static constexpr std::uint64_t kRemembered = std::uint64_t{1} << 18;

  void note(Entry entry);
  void append(Entry entry);
  bool remembers(std::uint64_t at) const { return at < length_ && length_ - at <= kRemembered; }
  Entry entry_at(std::uint64_t at) const { return log_[at % kRemembered]; }

  std::vector<Entry> log_;
  std::uint64_t length_ = 0;
  std::uint64_t cursor_ = 0;
  std::map<std::pair<Entry, Entry>, std::uint64_t> after_pair_;
  std::map<Entry, std::uint64_t> after_entry_;
};

}  // namespace overspill::detail
