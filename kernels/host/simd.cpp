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

HWY_BEFORE_NAMESPACE();
namespace overspill::kernels::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kMostLanes = 16;
using Floats = hn::CappedTag<float, kMostLanes>;
using Ints = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using Shorts = hn::Rebind<std::int16_t, Floats>;
using Vector = hn::Vec<Floats>;
using Bits = hn::Vec<Words>;

HWY_INLINE Vector splat(float value) {
  return hn::Set(Floats(), value);
}

HWY_INLINE Bits canonical(Vector value) {
  const Vector nan = hn::BitCast(Floats(), hn::Set(Words(), kCanonicalNan));
  return hn::BitCast(Words(), hn::IfThenElse(hn::Eq(value, value), value, nan));
}

/// `a * b + c`, rounded once. On a CPU without that instruction, Highway's own would round twice.
HWY_INLINE Vector fused(Vector a, Vector b, Vector c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  std::array<std::array<float, kMostLanes>, 3> lanes{};
  hn::StoreU(a, Floats(), lanes[0].data());
  hn::StoreU(b, Floats(), lanes[1].data());
  hn::StoreU(c, Floats(), lanes[2].data());
  for (std::size_t i = 0; i < hn::Lanes(Floats()); ++i) {
    lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  }
  return hn::LoadU(Floats(), lanes[0].data());
#endif
}

HWY_INLINE Vector zero_below(float least, Vector value) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(value), splat(least)), value);
}

HWY_INLINE Vector load(const float* from) {
  return hn::LoadU(Floats(), from);
}

HWY_INLINE Vector load(const BFloat16* from) {
  const auto halves = hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(from));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
}

HWY_INLINE void store_top_half(Bits bits, BFloat16* to) {
  const auto top = hn::BitCast(Ints(), hn::ShiftRight<16>(bits));
  hn::StoreU(hn::DemoteTo(Halves(), top), Halves(), reinterpret_cast<std::uint16_t*>(to));
}

HWY_INLINE void store(Vector value, float* to) {
  hn::StoreU(value, Floats(), to);
}

// Highway's own narrowing truncates, so round with integers.
HWY_INLINE void store(Vector value, BFloat16* to) {
  const Bits bits = canonical(value);
  const Bits odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  store_top_half(hn::Add(hn::Add(bits, hn::Set(Words(), 0x7fff)), odd), to);
}

HWY_INLINE Vector load_master(const BFloat16* weight, const std::int16_t* remainder) {
  const auto rest = hn::PromoteTo(Ints(), hn::LoadU(Shorts(), remainder));
  return hn::BitCast(Floats(), hn::Add(hn::BitCast(Ints(), load(weight)), rest));
}

HWY_INLINE void store_master(Vector master, BFloat16* weight, std::int16_t* remainder) {
  const Bits bits = canonical(master);
  store_top_half(hn::Add(bits, hn::Set(Words(), 0x8000)), weight);
  const auto rest = hn::ShiftRight<16>(hn::ShiftLeft<16>(hn::BitCast(Ints(), bits)));
  hn::StoreU(hn::DemoteTo(Shorts(), rest), Shorts(), remainder);
}

/// The end of an array, padded with zeros to a whole vector and written back when done.
template <typename T>
class Tail {
 public:
  Tail(T* array, std::size_t count) : array_(array), count_(count) {
    std::copy_n(array, count, padded_.begin());
  }
  Tail(const Tail&) = delete;
  Tail& operator=(const Tail&) = delete;
  ~Tail() {
    if constexpr (!std::is_const_v<T>) std::copy_n(padded_.begin(), count_, array_);
  }
  T* data() { return padded_.data(); }

 private:
  std::array<std::remove_const_t<T>, kMostLanes> padded_{};
  T* array_;
  std::size_t count_;
};

/// Tails run through the same vector code, so that no result depends on where work was split.
template <typename Body, typename... T>
HWY_INLINE void for_each_vector(std::size_t count, Body& body, T*... arrays) {
  const std::size_t lanes = hn::Lanes(Floats());
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) body((arrays + i)...);
  if (i < count) body(Tail<T>(arrays + i, count - i).data()...);
}

/// `advance_moments` and `advance_weight`, on vectors. `Moment` is const if it is only read.
template <typename Moment>
struct AdamBody {
  AdamScalars s;

  HWY_INLINE void moments(Vector gradient, Moment* exp_avg, Moment* exp_avg_sq, Vector& m,
                          Vector& v) const {
    const Vector g = zero_below(kLeastGradient, hn::Mul(gradient, splat(s.gradient_scale)));
    const Vector old = load(exp_avg);
    const Vector gap = hn::Sub(g, old);
    const Vector mean = s.one_minus_beta1 < 0.5F ? fused(splat(s.one_minus_beta1), gap, old)
                                                 : fused(splat(-s.beta1), gap, g);
    v = zero_below(kLeastMoment, fused(hn::Mul(splat(s.one_minus_beta2), g), g,
                                       hn::Mul(splat(s.beta2), load(exp_avg_sq))));
    m = hn::IfThenZeroElse(hn::Eq(v, splat(0)), zero_below(kLeastMoment, mean));
    if constexpr (!std::is_const_v<Moment>) {
      store(m, exp_avg);
      store(v, exp_avg_sq);
    }
  }

  HWY_INLINE Vector update(Vector weight, Vector gradient, Moment* exp_avg,
                           Moment* exp_avg_sq) const {
    Vector m;
    Vector v;
    moments(gradient, exp_avg, exp_avg_sq, m, v);
    const Vector denominator = fused(hn::Sqrt(v), splat(s.inverse_root_correction2), splat(s.eps));
    return fused(splat(-s.step_size), hn::Div(m, denominator), hn::Mul(weight, splat(s.decay)));
  }

  template <typename G>
  HWY_INLINE void operator()(const G* g, Moment* exp_avg, Moment* exp_avg_sq) const {
    Vector m;
    Vector v;
    moments(load(g), exp_avg, exp_avg_sq, m, v);
  }

  template <typename G>
  HWY_INLINE void operator()(const G* g, Moment* m, Moment* v, float* weight) const {
    store(hn::BitCast(Floats(), canonical(update(load(weight), load(g), m, v))), weight);
  }

  template <typename G>
  HWY_INLINE void operator()(const G* g, Moment* m, Moment* v, BFloat16* weight,
                             std::int16_t* remainder) const {
    store_master(update(load_master(weight, remainder), load(g), m, v), weight, remainder);
  }
};

template <typename G, typename Moment>
void adamw_with(const AdamArrays& arrays, const AdamSegment& segment) {
  const std::size_t at = segment.first;
  const AdamBody<Moment> body{segment.scalars};
  const G* g = static_cast<const G*>(arrays.gradient) + at;
  Moment* m = arrays.exp_avg + at;
  Moment* v = arrays.exp_avg_sq + at;
  if (arrays.pass == AdamPass::Moments) return for_each_vector(segment.count, body, g, m, v);
  switch (arrays.weight_dtype) {
    case DType::Float32:
      return for_each_vector(segment.count, body, g, m, v, static_cast<float*>(arrays.weight) + at);
    case DType::BFloat16:
      return for_each_vector(segment.count, body, g, m, v,
                             static_cast<BFloat16*>(arrays.weight) + at, arrays.remainder + at);
  }
}

template <typename G>
void adamw_from(const AdamArrays& arrays, const AdamSegment& segment) {
  if (arrays.pass == AdamPass::Weights) return adamw_with<G, const float>(arrays, segment);
  adamw_with<G, float>(arrays, segment);
}

// These switch for themselves: code for a SIMD target cannot be inlined into `with_type`.
void adamw_target(const AdamArrays& arrays, const AdamSegment& segment) {
  switch (arrays.gradient_dtype) {
    case DType::Float32:
      return adamw_from<float>(arrays, segment);
    case DType::BFloat16:
      return adamw_from<BFloat16>(arrays, segment);
  }
}

void copy_target(void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kLeastStreamed = std::size_t{1} << 17;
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
  }
}

void accumulate_target(const Accumulation& piece) {
  switch (piece.sum_dtype) {
    case DType::Float32:
      return accumulate_into<float>(piece);
    case DType::BFloat16:
      return accumulate_into<BFloat16>(piece);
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

HWY_EXPORT(adamw_target);
HWY_EXPORT(accumulate_target);
HWY_EXPORT(sum_squares_target);
HWY_EXPORT(copy_target);
HWY_EXPORT(name_target);

void adamw(const AdamArrays& arrays, const AdamSegment& segment) {
  HWY_DYNAMIC_DISPATCH(adamw_target)(arrays, segment);
}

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
