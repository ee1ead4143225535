#include "kernels/host/grains.h"

#include <algorithm>

#include "kernels/kernels.h"

namespace overspill::kernels {
namespace {

/// The most blocks in one task: tens of microseconds.
constexpr std::size_t kLargestGrain = 32768 / kMomentBlock;

/// Work below this size stays on the calling thread, since waking a worker would take longer.
constexpr std::size_t kLeastShared = kNormBlock / kMomentBlock;

std::size_t divide_up(std::size_t a, std::size_t b) {
  return (a + b - 1) / b;
}

}  // namespace

Grains::Grains(std::vector<std::size_t> counts, std::size_t threads)
    : counts_(std::move(counts)), starts_{0} {
  for (const std::size_t count : counts_) {
    starts_.push_back(starts_.back() + divide_up(count, kMomentBlock));
  }
  const std::size_t blocks = starts_.back();
  if (blocks >= kLeastShared) size_ = divide_up(blocks, threads * kLargestGrain) * threads;
}

void Grains::for_each_part(std::size_t grain, const PartUse& use) const {
  const std::size_t end = starts_.back() * (grain + 1) / size_;
  for (std::size_t block = starts_.back() * grain / size_; block < end;) {
    const std::size_t array = std::ranges::upper_bound(starts_, block) - starts_.begin() - 1;
    const std::size_t first = (block - starts_[array]) * kMomentBlock;
    const std::size_t blocks = std::min(end, starts_[array + 1]) - block;
    use(array, first, std::min(blocks * kMomentBlock, counts_[array] - first));
    block += blocks;
  }
}

}  // namespace overspill::kernels
