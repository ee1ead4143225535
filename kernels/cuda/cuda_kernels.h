#pragma once

#include <memory>

#include "kernels/kernels.h"

namespace overspill::kernels {

/// Call the kernels with their GPU current, as `Device::launch` arranges.
std::unique_ptr<Kernels> make_cuda_kernels();

}  // namespace overspill::kernels
