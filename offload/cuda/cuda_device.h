#pragma once

#include <memory>

#include "offload/device.h"

namespace overspill::offload {

/// The GPU of this local rank, or the only visible one. Throws ConfigError, saying why, if the
/// machine has none that can be used. No call leaves a thread's current device changed.
std::shared_ptr<Device> make_cuda_device(int local_rank);

}  // namespace overspill::offload
