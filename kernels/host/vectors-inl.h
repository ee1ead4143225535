// Loads, stores and loops that the SIMD kernels share. Highway includes it once for each target.

#if defined(OVERSPILL_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OVERSPILL_VECTORS_INL_H
#undef OVERSPILL_VECTORS_INL_H
#else
#define OVERSPILL_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "kernels/element.h"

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

template <typename T>
HWY_INLINE void store_low_half(Bits bits, T* to) {
  static_assert(sizeof(T) == 2);
  hn::StoreU(hn::TruncateTo(Halves(), bits), Halves(), reinterpret_cast<std::uint16_t*>(to));
}

HWY_INLINE void store_top_half(Bits bits, BFloat16* to) {
  store_low_half(hn::ShiftRight<16>(bits), to);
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
  store_low_half(bits, remainder);
}

/// The end of an array, padded with zeros to `Size` elements and written back when done.
template <typename T, std::size_t Size = kMostLanes>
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
  std::array<std::remove_const_t<T>, Size> padded_{};
  T* array_;
  std::size_t count_;
};

/// Tails run through the same vector code, so that no result depends on where work was split.
/// With `Ahead`, each array is prefetched that many elements early.
template <std::size_t Ahead = 0, typename Body, typename... T>
HWY_INLINE void for_each_vector(std::size_t count, Body& body, T*... arrays) {
  const std::size_t lanes = hn::Lanes(Floats());
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    if (Ahead > 0 && i + Ahead < count) (hwy::Prefetch(arrays + i + Ahead), ...);
    body((arrays + i)...);
  }
  if (i < count) body(Tail<T>(arrays + i, count - i).data()...);
}

}  // namespace overspill::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
