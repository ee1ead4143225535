#include "kernels/cuda/cuda_kernels.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <string>

#include "kernels/cuda/work.h"
#include "overspill/error.h"

namespace overspill::kernels {
namespace {

/// Enough to fill the largest GPU. Beyond it, threads stride.
constexpr std::size_t kMostBlocks = 1024;

unsigned blocks_for(std::size_t elements, std::size_t per_block) {
  return static_cast<unsigned>((elements + per_block - 1) / per_block);
}

void check(int status) {
  if (status == cudaSuccess) return;
  throw DeviceError(std::string("A CUDA kernel did not start: ") +
                    cudaGetErrorString(static_cast<cudaError_t>(status)) + ".");
}

template <typename Work, typename Piece>
void launch_in_batches(Work work, std::span<const Piece> pieces, void* stream) {
  while (!pieces.empty()) {
    const auto batch = pieces.first(std::min(pieces.size(), cuda::kBatch));
    pieces = pieces.subspan(batch.size());
    std::copy(batch.begin(), batch.end(), std::begin(work.pieces));
    std::size_t longest = 0;
    for (const Piece& piece : batch) longest = std::max(longest, piece.count);
    if (longest == 0) continue;
    constexpr std::size_t kPerBlock = cuda::kThreads * cuda::kVector;
    const unsigned blocks = blocks_for(std::min(longest, kMostBlocks * kPerBlock), kPerBlock);
    check(cuda::launch(work, {blocks, static_cast<unsigned>(batch.size())}, stream));
  }
}

class CudaKernels final : public Kernels {
 public:
  void adamw(const AdamArrays& arrays, std::span<const AdamSegment> segments,
             void* stream) override {
    launch_in_batches(cuda::AdamWork{arrays, {}}, segments, stream);
  }

  void accumulate(std::span<const Accumulation> pieces, void* stream) override {
    launch_in_batches(cuda::AccumulateWork{}, pieces, stream);
  }

  void sum_squares(const void* values, DType dtype, std::size_t count, double* sums,
                   void* stream) override {
    if (count == 0) return;
    check(cuda::launch(cuda::SumSquaresWork{values, count, sums, dtype},
                       {blocks_for(count, kNormBlock), 1}, stream));
  }
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels() {
  return std::make_unique<CudaKernels>();
}

}  // namespace overspill::kernels
