#pragma once

#include <memory>
#include <vector>

#include "kernels/kernels.h"

namespace overspill::kernels {

/// The SIMD kernels on `threads` threads. The results do not depend on that number.
std::unique_ptr<Kernels> make_host_kernels(int threads, const std::vector<int>& cores = {});

}  // namespace overspill::kernels
