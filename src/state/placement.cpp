#include "src/state/placement.h"

#include <algorithm>

namespace overspill::detail {

void RingNeeds::include(const FlatKind& flat, const Placement& placement) {
  if (!flat.trainable) return;
  const auto stage = [&](const std::vector<Tier>& operands, Side side, std::size_t& host_ring) {
    const std::size_t staged =
        operands.size() - std::count(operands.begin(), operands.end(), memory_of(side));
    std::size_t& ring = side == Side::Device ? device : host_ring;
    ring = std::max(ring, staged);
    // Between a drive and the device, a tile passes through the host.
    if (std::find(operands.begin(), operands.end(), Tier::Nvme) != operands.end()) {
      host_ring = std::max<std::size_t>(host_ring, 1);
    }
  };
  // A new gradient arrives in a slot on the device.
  stage({Tier::Device, placement.homes[Role::Gradients]}, placement.accumulate_on, gradient);

  // An update reads it from its home, inside backward straight from that slot, or from its copy.
  std::vector<Tier> sources{placement.homes[Role::Gradients], Tier::Device};
  if (placement.moments_due == MomentsDue::BeforeNextStep) {
    sources.push_back(placement.homes[Role::Optimizer]);
  }
  for (const Tier gradient_tier : sources) {
    std::vector<Tier> operands;
    for (const TypedPlane& typed : planes_of(flat)) {
      operands.push_back(typed.role == Role::Gradients ? gradient_tier
                                                       : placement.homes[typed.role]);
    }
    stage(operands, placement.update_on, update);
  }
}

}  // namespace overspill::detail
