#include "src/schedule/activation_schedule.h"

#include <algorithm>
#include <utility>

#include "nvme/io_queue.h"

namespace overspill::detail {

StashTicket::~StashTicket() {
  const std::lock_guard lock(dropped->mutex);
  dropped->numbers.push_back(number);
}

ActivationSchedule::ActivationSchedule(Schedule& schedule) : schedule_(schedule) {
  const MemoryMap& map = schedule.map();
  for (std::size_t i = 0; i < map.activation_window.count; ++i) {
    page_bytes_ = free_window_.emplace_back(map.activation_window[i]).bytes;
  }
  for (const Tier tier : kTiers) {
    const Pool& homes = map.activation_homes[tier];
    for (std::size_t i = homes.count; i-- > 0;) free_homes_[tier].push_back(homes[i]);
  }
}

std::shared_ptr<const StashTicket> ActivationSchedule::put_away(std::uint64_t bytes, Stream stream,
                                                                const Copy& copy,
                                                                StashOrder order) {
  free_dropped();
  const std::size_t room = free_homes_[Tier::Host].size() + free_homes_[Tier::Nvme].size();
  if (room == 0 || bytes > room * page_bytes_) return nullptr;
  auto ticket = std::make_shared<StashTicket>(
      dropped_, StashNumber{order.depth, ~order.micro_batch, next_age_++});
  std::vector<Page>& pages = stashes_[ticket->number];
  for (const Extent& part : Extent{0, bytes}.pieces(page_bytes_)) {
    // What is put away first is wanted last, so it goes to the slower tier.
    auto& homes = free_homes_[free_homes_[Tier::Nvme].empty() ? Tier::Host : Tier::Nvme];
    const Page& page = pages.emplace_back(Page{homes.back(), part.count});
    homes.pop_back();
    if (free_window_.empty()) {
      // The oldest page has had the most time to be copied out.
      leave_window(
          *std::ranges::min_element(in_window_, {}, [](const Key& key) { return key.first.age; }));
    }
    enter_window({ticket->number, pages.size() - 1});
    const Region near = page.near.value();
    const OpId visit = schedule_.add(Visit{.writes = {near}, .stream = stream});
    copy(near.slice(0, part.count), part.first);
    schedule_.leave(visit);
    transfer(near, page.home, page.bytes);
  }
  return ticket;
}

void ActivationSchedule::get_back(const StashTicket& ticket, Stream stream, const Copy& copy) {
  free_dropped();
  const std::vector<Page>& pages = stashes_.at(ticket.number);
  for (std::size_t index = pages.size(); index-- > 0;) {
    const Key key{ticket.number, index};
    if (!pages[index].near) {
      // The newer pages in the window were a wrong guess at what comes next.
      while (in_window_.upper_bound(key) != in_window_.end()) leave_window(*in_window_.rbegin());
      load(key);
      prefetch(key);
    }
    const Region near = pages[index].near.value();
    const OpId visit = schedule_.add(Visit{.reads = {near}, .stream = stream});
    copy(near.slice(0, pages[index].bytes), index * page_bytes_);
    schedule_.leave(visit);
    leave_window(key);
    prefetch(key);
  }
}

void ActivationSchedule::free_dropped() {
  std::vector<StashNumber> numbers;
  {
    const std::lock_guard lock(dropped_->mutex);
    numbers.swap(dropped_->numbers);
  }
  for (const StashNumber& number : numbers) {
    const std::vector<Page>& pages = stashes_.at(number);
    for (std::size_t index = pages.size(); index-- > 0;) {
      if (pages[index].near) leave_window({number, index});
      free_homes_[pages[index].home.tier].push_back(pages[index].home);
    }
    stashes_.erase(number);
  }
}

/// Evicting a page from the window is safe: its copy to the host or the drives has been scheduled,
/// and later operations wait for that copy.
void ActivationSchedule::enter_window(const Key& key) {
  if (free_window_.empty()) leave_window(*in_window_.begin());
  page_at(key).near = free_window_.front();
  free_window_.pop_front();
  in_window_.insert(key);
}

void ActivationSchedule::leave_window(const Key& key) {
  free_window_.push_back(std::exchange(page_at(key).near, std::nullopt).value());
  in_window_.erase(Key(key));  // `key` may be the set's own.
}

void ActivationSchedule::load(const Key& key) {
  enter_window(key);
  const Page& page = page_at(key);
  transfer(page.home, page.near.value(), page.bytes);
}

/// Fills the window's free places with the pages before this one, newest first.
void ActivationSchedule::prefetch(Key from) {
  for (auto stash = stashes_.find(from.first); !free_window_.empty();) {
    if (from.second > 0) {
      if (!stash->second[--from.second].near) load(from);
    } else if (stash == stashes_.begin()) {
      return;
    } else {
      --stash;
      from = {stash->first, stash->second.size()};
    }
  }
}

void ActivationSchedule::transfer(const Region& from, const Region& to, std::uint64_t bytes) {
  const std::uint64_t moved = round_up(bytes, nvme::kAlignment);
  schedule_.move({from.slice(0, moved), ElementType::UInt8},
                 {to.slice(0, moved), ElementType::UInt8}, Staging::Activations,
                 Urgency::Activations);
}

}  // namespace overspill::detail
