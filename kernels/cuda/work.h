#pragma once

// What one CUDA thread does in each kernel. It is plain C++ too, so that it is tested without a
// GPU.

#include "kernels/compact.h"

namespace overspill::kernels::cuda {

inline constexpr unsigned kThreads = 256;

/// Elements that a thread takes at once: 16 bytes of bf16, or twice 16 of fp32.
inline constexpr std::size_t kVector = 8;

/// How many pieces fit in a kernel's 4 KiB of arguments.
inline constexpr std::size_t kBatch = 60;

// std::array is host code to nvcc.
// NOLINTBEGIN(modernize-avoid-c-arrays)
template <typename T>
struct alignas(16) Vector {
  T at[kVector];
};

/// The grid's second dimension picks the piece, and the threads of the first stride over it.
struct AdamWork {
  AdamArrays arrays;
  AdamSegment pieces[kBatch];
};

struct AccumulateWork {
  Accumulation pieces[kBatch];
};
// NOLINTEND(modernize-avoid-c-arrays)

/// A block of threads sums one block of elements.
struct SumSquaresWork {
  const void* values;
  std::size_t count;
  double* sums;
  DType dtype;
};

struct Grid {
  unsigned blocks;
  unsigned pieces;
};

/// A thread among those that share a piece.
struct Thread {
  std::size_t index;
  std::size_t count;
};

OVERSPILL_ANYWHERE bool is_whole(const void* address, std::size_t count) {
  return count >= kVector && reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

/// Moves 16 bytes at a time, except at an array's end or where it is not aligned.
template <typename T>
OVERSPILL_ANYWHERE Vector<T> load(const T* from, std::size_t count) {
  if (is_whole(from, count)) return *reinterpret_cast<const Vector<T>*>(from);
  Vector<T> vector{};
  for (std::size_t i = 0; i < kVector; ++i) {
    if (i < count) vector.at[i] = from[i];
  }
  return vector;
}

template <typename T>
OVERSPILL_ANYWHERE void store_whole(const Vector<T>& vector, T* to) {
#ifdef __CUDA_ARCH__
  // nvcc splits an assignment into a store for each element, but it cannot split this intrinsic.
  for (std::size_t i = 0; i < kVector; i += sizeof(uint4) / sizeof(T)) {
    uint4 words;
    memcpy(&words, &vector.at[i], sizeof words);
    __stwb(reinterpret_cast<uint4*>(to + i), words);
  }
#else
  *reinterpret_cast<Vector<T>*>(to) = vector;
#endif
}

template <typename T>
OVERSPILL_ANYWHERE void store(const Vector<T>& vector, T* to, std::size_t count) {
  if (is_whole(to, count)) return store_whole(vector, to);
  for (std::size_t i = 0; i < kVector; ++i) {
    if (i < count) to[i] = vector.at[i];
  }
}

OVERSPILL_ANYWHERE Vector<float> load_floats(const void* array, DType dtype, std::size_t at,
                                             std::size_t count) {
  Vector<float> wide{};
  switch (dtype) {
    case DType::Float32:
      return load(static_cast<const float*>(array) + at, count);
    case DType::Bytes:
      break;
    case DType::BFloat16:
      const Vector<BFloat16> narrow = load(static_cast<const BFloat16*>(array) + at, count);
      for (std::size_t i = 0; i < kVector; ++i) wide.at[i] = widen(narrow.at[i]);
  }
  return wide;
}

OVERSPILL_ANYWHERE void store_floats(const Vector<float>& wide, void* array, DType dtype,
                                     std::size_t at, std::size_t count) {
  switch (dtype) {
    case DType::Float32:
      return store(wide, static_cast<float*>(array) + at, count);
    case DType::Bytes:
      break;
    case DType::BFloat16:
      Vector<BFloat16> rounded{};
      for (std::size_t i = 0; i < kVector; ++i) narrow(wide.at[i], rounded.at[i]);
      store(rounded, static_cast<BFloat16*>(array) + at, count);
  }
}

OVERSPILL_ANYWHERE Vector<float> load_master(const AdamArrays& a, std::size_t at,
                                             std::size_t count) {
  Vector<float> master{};
  switch (a.weight_dtype) {
    case DType::Float32:
      return load(static_cast<float*>(a.weight) + at, count);
    case DType::Bytes:
      break;
    case DType::BFloat16:
      const Vector<BFloat16> weight = load(static_cast<BFloat16*>(a.weight) + at, count);
      const Vector<std::int16_t> remainder = load(a.remainder + at, count);
      for (std::size_t i = 0; i < kVector; ++i) master.at[i] = join(weight.at[i], remainder.at[i]);
  }
  return master;
}

OVERSPILL_ANYWHERE void store_master(const Vector<float>& master, const AdamArrays& a,
                                     std::size_t at, std::size_t count) {
  switch (a.weight_dtype) {
    case DType::Float32:
      return store(master, static_cast<float*>(a.weight) + at, count);
    case DType::Bytes:
      break;
    case DType::BFloat16:
      Vector<BFloat16> weight{};
      Vector<std::int16_t> remainder{};
      for (std::size_t i = 0; i < kVector; ++i) split(master.at[i], weight.at[i], remainder.at[i]);
      store(weight, static_cast<BFloat16*>(a.weight) + at, count);
      store(remainder, a.remainder + at, count);
  }
}

/// Updates, in place, the moments of a segment's elements from `i` on.
OVERSPILL_ANYWHERE void advance(const AdamArrays& a, const AdamSegment& segment, std::size_t i,
                                Vector<float>& m, Vector<float>& v) {
  const std::size_t at = segment.first + i;
  const std::size_t left = segment.count - i;
  const Vector<float> g = load_floats(a.gradient, a.gradient_dtype, at, left);
  Vector<float> w{};
  if (a.pass != AdamPass::Moments) w = load_master(a, at, left);
  for (std::size_t j = 0; j < kVector; ++j) {
    advance_moments(segment.scalars, g.at[j], m.at[j], v.at[j], w.at[j]);
  }
  if (a.pass == AdamPass::Moments) return;
  for (std::size_t j = 0; j < kVector; ++j) {
    w.at[j] = advance_weight(segment.scalars, w.at[j], m.at[j], v.at[j]);
  }
  store_master(w, a, at, left);
}

OVERSPILL_ANYWHERE void run_sgd(const AdamArrays& a, const AdamSegment& segment, Thread thread) {
  const bool has_buffer = segment.scalars.form != Form::Sgd;
  for (std::size_t i = thread.index * kVector; i < segment.count; i += thread.count * kVector) {
    const std::size_t at = segment.first + i;
    const std::size_t left = segment.count - i;
    const Vector<float> g = load_floats(a.gradient, a.gradient_dtype, at, left);
    Vector<float> w = load_master(a, at, left);
    Vector<float> buffer{};
    if (has_buffer) buffer = load(static_cast<float*>(a.exp_avg) + at, left);
    for (std::size_t j = 0; j < kVector; ++j) {
      w.at[j] = advance_by_sgd(segment.scalars, g.at[j], w.at[j], buffer.at[j]);
    }
    store_master(w, a, at, left);
    if (has_buffer) store(buffer, static_cast<float*>(a.exp_avg) + at, left);
  }
}

/// For moments in fp32 or bf16. int8_work.h has the other kind.
OVERSPILL_ANYWHERE void run(const AdamWork& work, std::size_t piece, Thread thread) {
  const AdamArrays& a = work.arrays;
  const AdamSegment& segment = work.pieces[piece];
  if (is_sgd(segment.scalars.form)) return run_sgd(a, segment, thread);
  const DType dtype = a.moments == MomentType::Float32 ? DType::Float32 : DType::BFloat16;
  for (std::size_t i = thread.index * kVector; i < segment.count; i += thread.count * kVector) {
    const std::size_t at = segment.first + i;
    const std::size_t left = segment.count - i;
    Vector<float> m = load_floats(a.exp_avg, dtype, at, left);
    Vector<float> v = load_floats(a.exp_avg_sq, dtype, at, left);
    advance(a, segment, i, m, v);
    if (a.pass == AdamPass::Weights) continue;
    if (dtype == DType::Float32) {
      store(m, static_cast<float*>(a.exp_avg) + at, left);
      store(v, static_cast<float*>(a.exp_avg_sq) + at, left);
      continue;
    }
    Vector<BFloat16> short_m{};
    Vector<BFloat16> short_v{};
    for (std::size_t j = 0; j < kVector; ++j) {
      round_moments(m.at[j], v.at[j], noise_at(segment.seed, i + j), short_m.at[j], short_v.at[j]);
    }
    store(short_m, static_cast<BFloat16*>(a.exp_avg) + at, left);
    store(short_v, static_cast<BFloat16*>(a.exp_avg_sq) + at, left);
  }
}

OVERSPILL_ANYWHERE void run(const AccumulateWork& work, std::size_t piece, Thread thread) {
  const Accumulation& p = work.pieces[piece];
  for (std::size_t at = thread.index * kVector; at < p.count; at += thread.count * kVector) {
    const std::size_t left = p.count - at;
    Vector<float> sum{};
    if (p.addend != nullptr) sum = load_floats(p.addend, p.addend_dtype, at, left);
    if (p.keep != 0) {
      const Vector<float> old = load_floats(p.sum, p.sum_dtype, at, left);
      for (std::size_t j = 0; j < kVector; ++j) {
        sum.at[j] = p.addend != nullptr ? fmaf(p.keep, old.at[j], sum.at[j]) : p.keep * old.at[j];
      }
    }
    store_floats(sum, p.sum, p.sum_dtype, at, left);
  }
}

static_assert(kNormColumns == kThreads * kVector);

/// Sums this thread's columns of a block into `columns`, which the block's threads share.
OVERSPILL_ANYWHERE void sum_columns(const SumSquaresWork& work, std::size_t block,
                                    std::size_t thread, float* columns) {
  const std::size_t start = block * kNormBlock;
  const std::size_t end = work.count - start < kNormBlock ? work.count : start + kNormBlock;
  Vector<float> sums{};
  for (std::size_t at = start + thread * kVector; at < end; at += kNormColumns) {
    const Vector<float> row = load_floats(work.values, work.dtype, at, end - at);
    for (std::size_t j = 0; j < kVector; ++j) sums.at[j] = fmaf(row.at[j], row.at[j], sums.at[j]);
  }
  for (std::size_t j = 0; j < kVector; ++j) columns[thread * kVector + j] = sums.at[j];
}

/// This thread's part in adding the second `half` columns to the first. All threads must have
/// finished the round before.
OVERSPILL_ANYWHERE void fold_columns(std::size_t half, std::size_t thread, float* columns) {
  for (std::size_t j = thread; j < half; j += kThreads) columns[j] += columns[j + half];
}

// launch.cu defines these. Each returns a cudaError_t.

/// Loads every kernel onto the current GPU. CUDA would otherwise load each at its first launch, and
/// loading waits for the kernels that are running, NCCL's among them.
int load_kernels();

int launch(const AdamWork& work, Grid grid, void* stream);
int launch(const AccumulateWork& work, Grid grid, void* stream);
int launch(const SumSquaresWork& work, Grid grid, void* stream);

}  // namespace overspill::kernels::cuda
