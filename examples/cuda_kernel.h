#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace mlp {

/// Zeroes the values whose gate is not positive, which is both a ReLU and its derivative.
cudaError_t launch_keep_where_positive(const float* gate, float* values, std::size_t size,
                                       cudaStream_t stream);

}  // namespace mlp
