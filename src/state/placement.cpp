#include "src/state/placement.h"

#include <algorithm>

namespace overspill::detail {

void RingNeeds::include(const FlatKind& flat, const Placement& placement) {
  if (!flat.trainable) return;
  // Makes the rings long enough for one operation, given how many operands it has in each tier.
  const auto stage = [&](ByTier<std::size_t> operands, Side side, std::size_t& host_ring) {
    operands[memory_of(side)] = 0;
    std::size_t& ring = side == Side::Device ? device : host_ring;
    ring = std::max(ring, operands[Tier::Device] + operands[Tier::Host] + operands[Tier::Nvme]);
    // Between a drive and the device, a tile passes through the host.
    if (operands[Tier::Nvme] > 0) host_ring = std::max<std::size_t>(host_ring, 1);
  };
  const auto with_one_in = [](Tier tier, ByTier<std::size_t> operands) {
    ++operands[tier];
    return operands;
  };
  // A new gradient arrives in a slot on the device.
  const Tier gradient_home = placement.homes[Role::Gradients];
  stage(with_one_in(gradient_home, with_one_in(Tier::Device, {})), placement.accumulate_on,
        gradient);

  // An update reads the gradient from its plane, from that slot (inside backward), or from the kept
  // copy.
  ByTier<std::size_t> lasting;
  for (const PlaneSpec& spec : kPlanes) {
    if (spec.lasts() && spec.type(flat)) ++lasting[spec.home(placement.homes[spec.role])];
  }
  const bool kept = placement.moments_due == MomentsDue::BeforeNextStep;
  for (const Tier source :
       {gradient_home, Tier::Device, kept ? placement.homes[Role::Optimizer] : gradient_home}) {
    stage(with_one_in(source, lasting), placement.update_on,
          placement.uses_drives() ? drive_update : update);
  }
}

}  // namespace overspill::detail
