// In place of launch.cu: runs each CUDA thread's own code, one thread after another.

#include <array>

#include "kernels/cuda/work.h"
#include "tests/cpp/standin/pretend_gpu.h"

namespace overspill::kernels::cuda {
namespace {

using standin::reach;

template <typename Work>
int over_pieces(const Work& work, Grid grid, void* stream) {
  standin::require(grid.blocks > 0 && grid.pieces > 0 && grid.pieces <= kBatch, "an invalid grid");
  return standin::enqueue("kernel", static_cast<cudaStream_t>(stream), [work, grid] {
    const std::size_t threads = std::size_t{grid.blocks} * kThreads;
    for (std::size_t piece = 0; piece < grid.pieces; ++piece) {
      for (std::size_t thread = threads; thread-- > 0;) run(work, piece, {thread, threads});
    }
  });
}

}  // namespace

int launch(const AdamWork& work, Grid grid, void* stream) {
  const AdamSegment& last = work.pieces[grid.pieces - 1];
  const std::size_t end = last.first + last.count;
  AdamWork reached = work;
  AdamArrays& arrays = reached.arrays;
  arrays.weight = reach(arrays.weight, end * size_of(arrays.weight_dtype));
  arrays.remainder = reach(arrays.remainder, end * sizeof(std::int16_t));
  arrays.exp_avg = reach(arrays.exp_avg, end * sizeof(float));
  arrays.exp_avg_sq = reach(arrays.exp_avg_sq, end * sizeof(float));
  arrays.gradient = reach(arrays.gradient, end * size_of(arrays.gradient_dtype));
  return over_pieces(reached, grid, stream);
}

int launch(const AccumulateWork& work, Grid grid, void* stream) {
  AccumulateWork reached = work;
  for (Accumulation& piece : std::span(reached.pieces, grid.pieces)) {
    piece.sum = reach(piece.sum, piece.count * size_of(piece.sum_dtype));
    piece.addend = reach(piece.addend, piece.count * size_of(piece.addend_dtype));
  }
  return over_pieces(reached, grid, stream);
}

int launch(const SumSquaresWork& work, Grid grid, void* stream) {
  const SumSquaresWork reached{reach(work.values, work.count * size_of(work.dtype)), work.count,
                               reach(work.sums, grid.blocks * sizeof(double)), work.dtype};
  return standin::enqueue("kernel", static_cast<cudaStream_t>(stream), [reached, grid] {
    for (std::size_t block = 0; block < grid.blocks; ++block) {
      std::array<float, kNormColumns> columns{};
      for (std::size_t thread = 0; thread < kThreads; ++thread) {
        sum_columns(reached, block, thread, columns.data());
      }
      for (std::size_t half = kNormColumns / 2; half > 0; half /= 2) {
        for (std::size_t thread = kThreads; thread-- > 0;)
          fold_columns(half, thread, columns.data());
      }
      reached.sums[block] = columns[0];
    }
  });
}

}  // namespace overspill::kernels::cuda
