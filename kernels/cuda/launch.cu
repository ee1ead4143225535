#include <cuda_runtime.h>

#include <initializer_list>

#include "kernels/cuda/int8_work.h"

namespace overspill::kernels::cuda {

// __grid_constant__ lets threads index the pieces where they are, without a copy of their own.
template <typename Work>
__global__ void __launch_bounds__(kThreads) over_pieces(const __grid_constant__ Work work) {
  run(work, blockIdx.y,
      {std::size_t{blockIdx.x} * kThreads + threadIdx.x, std::size_t{gridDim.x} * kThreads});
}

__global__ void __launch_bounds__(kThreads) adamw_int8(const __grid_constant__ AdamWork work) {
  __shared__ Int8Board board;
  constexpr std::size_t kRound = kThreads * kVector;
  const AdamSegment& segment = work.pieces[blockIdx.y];
  for (std::size_t start = blockIdx.x * kRound; start < segment.count;
       start += gridDim.x * kRound) {
    Int8Thread thread(work.arrays, segment, start, threadIdx.x);
    thread.decode_and_advance(board);
    if (work.arrays.pass == AdamPass::Weights) continue;
    __syncthreads();
    thread.take_rungs(board);
    __syncthreads();
    thread.write_codes(board);
  }
}

__global__ void __launch_bounds__(kThreads) sum_squares(const SumSquaresWork work) {
  __shared__ float columns[kNormColumns];
  sum_columns(work, blockIdx.x, threadIdx.x, columns);
  for (std::size_t half = kNormColumns / 2; half > 0; half /= 2) {
    __syncthreads();
    fold_columns(half, threadIdx.x, columns);
  }
  if (threadIdx.x == 0) work.sums[blockIdx.x] = columns[0];
}

namespace {

template <typename... Works>
int load_each(void (*... kernels)(Works)) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel)) return status;
  }
  return cudaSuccess;
}

template <typename Work>
int start(void (*kernel)(Work), const Work& work, Grid grid, void* stream) {
  static_assert(sizeof work <= 4096);
  kernel<<<dim3(grid.blocks, grid.pieces), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(work);
  return cudaGetLastError();
}

}  // namespace

int load_kernels() {
  return load_each(over_pieces<AdamWork>, adamw_int8, over_pieces<AccumulateWork>, sum_squares);
}

int launch(const AdamWork& work, Grid grid, void* stream) {
  const bool int8 = work.arrays.moments == MomentType::Int8;
  return start(int8 ? adamw_int8 : over_pieces<AdamWork>, work, grid, stream);
}

int launch(const AccumulateWork& work, Grid grid, void* stream) {
  return start(over_pieces<AccumulateWork>, work, grid, stream);
}

int launch(const SumSquaresWork& work, Grid grid, void* stream) {
  return start(sum_squares, work, grid, stream);
}

}  // namespace overspill::kernels::cuda
