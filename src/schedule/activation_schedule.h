#pragma once

#include <compare>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "overspill/stash.h"
#include "src/schedule/schedule.h"

namespace overspill::detail {

/// Numbers the stashes, so that backward wants the greatest first.
struct StashNumber {
  std::uint64_t depth = 0;
  std::uint64_t turn = 0;  ///< It falls as the micro-batch rises.
  std::uint64_t age = 0;   ///< How many stashes were put away before this one.

  auto operator<=>(const StashNumber&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The numbers of stashes that the trainer no longer wants. It has a lock of its own, since a
/// garbage collector may drop a stash while another thread is inside the engine.
struct DroppedStashes {
  std::mutex mutex;
  std::vector<StashNumber> numbers;
};

/// A stash is kept for as long as its ticket lives.
struct StashTicket {
  StashTicket(std::shared_ptr<DroppedStashes> dropped, StashNumber number)
      : dropped(std::move(dropped)), number(number) {}
  StashTicket(const StashTicket&) = delete;
  StashTicket& operator=(const StashTicket&) = delete;
  ~StashTicket();

  std::shared_ptr<DroppedStashes> dropped;
  StashNumber number;
};

/// Keeps the trainer's activations on the host and the drives, in pages.
///
/// A page passes through a window on the device. The trainer's stream copies it there, which takes
/// little time, so the trainer can free its buffer at once while the slow copy runs beside it. The
/// window keeps the newest pages, since backward wants them first. As those are given back, older
/// ones are prefetched in their place.
class ActivationSchedule {
 public:
  /// Queues a copy on the trainer's stream, between a part of the window and the trainer's buffer
  /// from `offset` on.
  using Copy = std::function<void(const Region& window, std::uint64_t offset)>;

  explicit ActivationSchedule(Schedule& schedule);

  /// Null if there is no room for all of it.
  std::shared_ptr<const StashTicket> put_away(std::uint64_t bytes, Stream stream, const Copy& copy,
                                              StashOrder order = {});

  bool holds(const StashTicket& ticket) const { return ticket.dropped == dropped_; }
  void get_back(const StashTicket& ticket, Stream stream, const Copy& copy);

 private:
  struct Page {
    Region home;
    std::uint64_t bytes = 0;  ///< Of the trainer's buffer.
    std::optional<Region> near;
  };

  /// A stash's number, and a page's place in it.
  using Key = std::pair<StashNumber, std::size_t>;

  void free_dropped();
  void enter_window(const Key& key);
  void leave_window(const Key& key);
  void load(const Key& key);
  void prefetch(Key from);
  void transfer(const Region& from, const Region& to, std::uint64_t bytes);
  Page& page_at(const Key& key) { return stashes_.at(key.first).at(key.second); }

  Schedule& schedule_;
  std::uint64_t page_bytes_ = 0;
  ByTier<std::vector<Region>> free_homes_;
  std::deque<Region> free_window_;
  std::set<Key> in_window_;
  std::map<StashNumber, std::vector<Page>> stashes_;
  std::uint64_t next_age_ = 0;
  std::shared_ptr<DroppedStashes> dropped_ = std::make_shared<DroppedStashes>();
};

}  // namespace overspill::detail
