#include "src/plan/activations.h"

#include <algorithm>

#include "nvme/io_queue.h"

namespace overspill::detail {
namespace {

/// A call's activations travel in several pages, so that their copies overlap.
constexpr std::uint64_t kPagesForACall = 8;
constexpr std::uint64_t kLargestPage = std::uint64_t{8} << 20;

/// The window holds the activations of this many calls: one in use, one being copied, and one spare
/// for when a link or a drive is busy.
constexpr std::size_t kCallsInTheWindow = 3;
constexpr std::size_t kPagesOnTheirWayToDrives = 8;

std::size_t pages_for(std::uint64_t bytes, std::uint64_t page_bytes) {
  return round_up(bytes, page_bytes) / page_bytes;
}

std::uint64_t beyond(std::uint64_t bytes, std::uint64_t room) {
  return bytes - std::min(bytes, room);
}

}  // namespace

std::size_t pages_kept(const Workload& workload, std::uint64_t page_bytes) {
  std::size_t pages = 0;
  for (const UnitCall& call : workload.calls) pages += pages_for(call.kept_bytes, page_bytes);
  return pages;
}

KeptActivations::KeptActivations(const Workload& workload, const offload::Budget& budget,
                                 int lockstep)
    : may_take_budget(budget.trainer_may_grow) {
  std::uint64_t largest = 0;
  for (const UnitCall& call : workload.calls) {
    bytes += call.kept_bytes * lockstep;
    largest = std::max(largest, call.kept_bytes);
  }
  const std::uint64_t waiting = workload.waiting_bytes * (lockstep - 1);
  waiting_fits = may_take_budget || waiting <= budget.room_for_kept;
  if (may_take_budget) waiting_from_budget = beyond(waiting, budget.room_for_kept);
  if (bytes == 0) return;
  excess = beyond(bytes, beyond(budget.room_for_kept, waiting));
  page_bytes =
      std::min(kLargestPage, round_up(pages_for(largest, kPagesForACall), nvme::kAlignment));
  pages = pages_kept(workload, page_bytes) * lockstep;
  pages_of_largest_call = pages_for(largest, page_bytes);
}

PlacedActivations place_activations(const KeptActivations& kept, std::optional<Tier> home,
                                    const TierBytes& room, bool lean) {
  const auto from_budget = [&](std::uint64_t moved) {
    return kept.may_take_budget ? beyond(kept.excess, moved) : 0;
  };
  const std::uint64_t spare = kept.may_take_budget ? room[Tier::Device] : 0;
  if (kept.bytes == 0 || (home ? *home == Tier::Device : kept.excess <= spare)) {
    return {{}, kept.bytes, from_budget(0)};
  }

  ActivationPages pages{kept.page_bytes};
  pages.window = lean ? 1 : std::min(kept.pages, kCallsInTheWindow * kept.pages_of_largest_call);
  std::size_t moved = kept.pages;
  if (!home) {
    // A buffer is put away whole or not at all, so the last pages may stay empty.
    const std::uint64_t too_many = kept.excess - beyond(spare, pages.window * kept.page_bytes);
    moved = std::min(moved, pages_for(too_many, kept.page_bytes) + kept.pages_of_largest_call - 1);
  }
  const std::size_t buffers = lean ? 1 : kPagesOnTheirWayToDrives;
  const std::size_t fit_in_ram = room[Tier::Host] / kept.page_bytes;
  if (home == Tier::Nvme || (!home && room[Tier::Nvme] > 0 && moved > fit_in_ram)) {
    pages.buffers = buffers;
    pages.homes[Tier::Nvme] = home ? moved : moved - beyond(fit_in_ram, buffers);
  }
  pages.homes[Tier::Host] = moved - pages.homes[Tier::Nvme];
  // Each call's last page is partly empty.
  const auto gone =
      static_cast<std::uint64_t>(static_cast<double>(kept.bytes) * static_cast<double>(moved) /
                                 static_cast<double>(kept.pages));
  return {pages, beyond(kept.bytes, gone),
          std::min(from_budget(gone), beyond(spare, pages.window * kept.page_bytes))};
}

}  // namespace overspill::detail
