// In place of launch.cu: runs each CUDA thread's own code, one thread after another.

#include <array>
#include <vector>

#include "kernels/cuda/int8_work.h"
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

void adamw_int8(const AdamArrays& arrays, const AdamSegment& segment) {
  for (std::size_t start = 0; start < segment.count; start += kThreads * kVector) {
    Int8Board board{};
    std::vector<Int8Thread> threads;
    threads.reserve(kThreads);
    for (std::size_t thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back(arrays, segment, start, thread).decode_and_advance(board);
    }
    if (arrays.pass == AdamPass::Weights) continue;
    for (Int8Thread& thread : threads) thread.take_rungs(board);
    for (Int8Thread& thread : threads) thread.write_codes(board);
  }
}

}  // namespace

int load_kernels() {
  return standin::load_kernels();
}

int launch(const AdamWork& work, Grid grid, void* stream) {
  const AdamSegment& last = work.pieces[grid.pieces - 1];
  const std::size_t end = last.first + last.count;
  AdamWork reached = work;
  AdamArrays& arrays = reached.arrays;
  arrays.weight = reach(arrays.weight, end * size_of(arrays.weight_dtype));
  arrays.remainder = reach(arrays.remainder, end * sizeof(std::int16_t));
  const std::size_t width = arrays.moments == MomentType::Float32 ? 4 : 2;
  arrays.exp_avg = reach(arrays.exp_avg, end * width);
  arrays.exp_avg_sq = reach(arrays.exp_avg_sq, end * width);
  arrays.codes = reach(arrays.codes, end * width);
  arrays.scales =
      reach(arrays.scales, (end + kMomentBlock - 1) / kMomentBlock * sizeof(BlockScale));
  arrays.gradient = reach(arrays.gradient, end * size_of(arrays.gradient_dtype));
  if (arrays.moments != MomentType::Int8) return over_pieces(reached, grid, stream);
  return standin::enqueue("kernel", static_cast<cudaStream_t>(stream), [reached, grid] {
    for (const AdamSegment& segment : std::span(reached.pieces, grid.pieces)) {
      adamw_int8(reached.arrays, segment);
    }
  });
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
