#include "kernels/host/simd.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/element.h"

// Highway compiles this file once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/simd.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/host/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace overspill::kernels::simd::HWY_NAMESPACE {

void copy_target(void* to, const void* from, std::size_t bytes) {
  // Copies from this size on bypass the caches. It is below the size of a task when many gradients
  // are packed, which is a little under 128 KiB.
  constexpr std::size_t kLeastStreamed = std::size_t{1} << 16;
  constexpr std::size_t kLine = 64;
  auto* target = static_cast<std::uint8_t*>(to);
  const auto* source = static_cast<const std::uint8_t*>(from);
  std::size_t at = 0;
  if (bytes >= kLeastStreamed) {
    const hn::CappedTag<std::uint8_t, kLine> tag;
    at = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(target, source, at);
    for (; at + hn::Lanes(tag) <= bytes; at += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, source + at), tag, target + at);
    }
    hwy::FlushStream();  // A lock would not order these stores.
  }
  if (at < bytes) std::memcpy(target + at, source + at, bytes - at);
}

struct AccumulateBody {
  float keep;

  template <typename S, typename A>
  HWY_INLINE void operator()(S* sum, const A* addend) const {
    store(keep == 0 ? load(addend) : fused(splat(keep), load(sum), load(addend)), sum);
  }

  template <typename S>
  HWY_INLINE void operator()(S* sum) const {
    store(keep == 0 ? splat(0) : hn::Mul(splat(keep), load(sum)), sum);
  }
};

template <typename S>
void accumulate_into(const Accumulation& piece) {
  const AccumulateBody body{piece.keep};
  S* sum = static_cast<S*>(piece.sum);
  if (piece.addend == nullptr) return for_each_vector(piece.count, body, sum);
  switch (piece.addend_dtype) {
    case DType::Float32:
      if (std::is_same_v<S, float> && piece.keep == 0) {
        return copy_target(sum, piece.addend, piece.count * sizeof(float));
      }
      return for_each_vector(piece.count, body, sum, static_cast<const float*>(piece.addend));
    case DType::BFloat16:
      return for_each_vector(piece.count, body, sum, static_cast<const BFloat16*>(piece.addend));
    case DType::Bytes:
      std::abort();
  }
}

// These switch on the dtype themselves, because code for a SIMD target cannot be inlined into
// `with_type`.
void accumulate_target(const Accumulation& piece) {
  switch (piece.sum_dtype) {
    case DType::Float32:
      return accumulate_into<float>(piece);
    case DType::BFloat16:
      return accumulate_into<BFloat16>(piece);
    case DType::Bytes:
      std::abort();
  }
}

struct AddSquares {
  template <typename T>
  HWY_INLINE void operator()(float* columns, const T* row) const {
    const Vector value = load(row);
    store(fused(value, value, load(columns)), columns);
  }
};

struct AddColumns {
  HWY_INLINE void operator()(float* left, const float* right) const {
    store(hn::Add(load(left), load(right)), left);
  }
};

/// One block, in the order of Note [The same bits everywhere].
template <typename T>
double sum_squares_of(const T* values, std::size_t count) {
  alignas(64) std::array<float, kNormColumns> columns{};
  const AddSquares add_squares;
  const AddColumns add_columns;
  for (std::size_t row = 0; row < count; row += kNormColumns) {
    for_each_vector(std::min(kNormColumns, count - row), add_squares, columns.data(), values + row);
  }
  for (std::size_t half = kNormColumns / 2; half > 0; half /= 2) {
    for_each_vector(half, add_columns, columns.data(), std::as_const(columns).data() + half);
  }
  return columns[0];
}

double sum_squares_target(const void* values, DType dtype, std::size_t count) {
  switch (dtype) {
    case DType::Float32:
      return sum_squares_of(static_cast<const float*>(values), count);
    case DType::BFloat16:
      return sum_squares_of(static_cast<const BFloat16*>(values), count);
    case DType::Bytes:
      break;
  }
  return NAN;
}

const char* name_target() {
  return hwy::TargetName(HWY_TARGET);
}

}  // namespace overspill::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace overspill::kernels::simd {

HWY_EXPORT(accumulate_target);
HWY_EXPORT(sum_squares_target);
HWY_EXPORT(copy_target);
HWY_EXPORT(name_target);

void accumulate(const Accumulation& piece) {
  HWY_DYNAMIC_DISPATCH(accumulate_target)(piece);
}

double sum_squares(const void* values, DType dtype, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_squares_target)(values, dtype, count);
}

void copy(void* to, const void* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(copy_target)(to, from, bytes);
}

const char* target_name() {
  return HWY_DYNAMIC_DISPATCH(name_target)();
}

}  // namespace overspill::kernels::simd
#endif
