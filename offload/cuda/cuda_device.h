#pragma once

#include <memory>

#include "offload/device.h"

namespace overspill::offload {

/// Throws ConfigError, with CUDA's reason, if there is none that it can use.
int count_cuda_devices();

/// Returns the calling thread's current device.
int current_cuda_device();

/// Loads the engine's kernels onto it. None of its calls leaves a thread's current device changed.
std::shared_ptr<Device> make_cuda_device(int index);

}  // namespace overspill::offload
