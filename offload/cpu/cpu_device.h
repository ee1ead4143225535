#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "offload/device.h"

namespace overspill::offload {

/// A device made of host memory, with a thread for each stream. As on a GPU, the first failure of
/// queued work spoils the device: later work is skipped, and every event throws.
std::shared_ptr<Device> make_cpu_device(
    std::uint64_t capacity = std::numeric_limits<std::uint64_t>::max());

}  // namespace overspill::offload
