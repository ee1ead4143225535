#pragma once

#include <memory>

#include "offload/device.h"

namespace overspill::test {

/// A device that takes every liberty that a GPU may. Work runs only once the host waits for it,
/// one awaited event at a time in an order drawn from the seed, and nothing runs that the event
/// does not depend on. Fresh and discarded memory holds NaNs.
std::shared_ptr<offload::Device> make_hostile_device(unsigned seed);

}  // namespace overspill::test
