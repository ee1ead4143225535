#include "src/schedule/update_queue.h"

#include <algorithm>

namespace overspill::detail {
namespace {

constexpr int kFlatsAtATime = 2;

/// True if the update copies the weights into staging buffers. A fetch can take them from there, so
/// running the update before the fetch would cost a second read.
bool should_wait_for_fetch(const Cells& cell) {
  return cell.weight.tier() != Tier::Device && cell.weight.tier() != memory_of(cell.update_on);
}

}  // namespace

void UpdateQueue::restart(const std::vector<std::size_t>& forward) {
  entries_.clear();
  waits_for_fetches_ = true;
  std::vector<std::size_t> flats;
  for (const std::size_t unit : forward) {
    for (const std::size_t flat : layout_.trainable_flats_of(unit)) flats.push_back(flat);
  }
  for (const std::size_t flat : flats) entries_.push_back({flat, UpdateSchedule::Part::Weights});
  std::reverse(flats.begin(), flats.end());
  for (const UpdateSchedule::Part part :
       {UpdateSchedule::Part::UseOfGradient, UpdateSchedule::Part::Moments}) {
    for (const std::size_t flat : flats) entries_.push_back({flat, part});
  }
}

void UpdateQueue::advance() {
  for (int started = 0; started < kFlatsAtATime && !entries_.empty(); entries_.pop_front()) {
    const auto [flat, part] = entries_.front();
    if (updates_.next_part(flat) != part) continue;
    if (part == UpdateSchedule::Part::Weights) {
      // Staging is used in the order of scheduling, so a later unit must not pass this one.
      if (waits_for_fetches_ && should_wait_for_fetch(map_.cells[flat])) return;
      updates_.run_weights(flat);
    } else if (part == UpdateSchedule::Part::UseOfGradient) {
      updates_.run_use_of_gradient(flat);
    } else {
      updates_.run(flat);
    }
    ++started;
  }
}

}  // namespace overspill::detail
