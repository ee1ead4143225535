#include "cuda_kernel.h"

namespace mlp {
namespace {

constexpr unsigned kThreads = 256;

__global__ void keep_where_positive(const float* gate, float* values, std::size_t size) {
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < size) values[i] = gate[i] > 0 ? values[i] : 0;
}

}  // namespace

cudaError_t launch_keep_where_positive(const float* gate, float* values, std::size_t size,
                                       cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>((size + kThreads - 1) / kThreads);
  keep_where_positive<<<blocks, kThreads, 0, stream>>>(gate, values, size);
  return cudaGetLastError();
}

}  // namespace mlp
