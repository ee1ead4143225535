// The functions of element.h and compact.h, on vectors. See Note [The same bits everywhere].

#include "kernels/compact.h"
#include "kernels/host/simd.h"

// Highway compiles this file once for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/simd_adamw.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/host/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace overspill::kernels::simd::HWY_NAMESPACE {

HWY_INLINE Bits word(std::uint32_t value) {
  return hn::Set(Words(), value);
}

HWY_INLINE Vector as_floats(Bits bits) {
  return hn::BitCast(Floats(), bits);
}

HWY_INLINE void advance_moments(const AdamScalars& s, Vector gradient, Vector& m, Vector& v) {
  const Vector g = zero_below(kLeastGradient, hn::Mul(gradient, splat(s.gradient_scale)));
  const Vector gap = hn::Sub(g, m);
  const Vector mean = s.one_minus_beta1 < 0.5F ? fused(splat(s.one_minus_beta1), gap, m)
                                               : fused(splat(-s.beta1), gap, g);
  v = zero_below(kLeastMoment,
                 fused(hn::Mul(splat(s.one_minus_beta2), g), g, hn::Mul(splat(s.beta2), v)));
  m = hn::IfThenZeroElse(hn::Eq(v, splat(0)), zero_below(kLeastMoment, mean));
}

HWY_INLINE Vector advanced(const AdamScalars& s, Vector weight, Vector m, Vector v) {
  const Vector denominator = fused(hn::Sqrt(v), splat(s.inverse_root_correction2), splat(s.eps));
  return fused(splat(-s.step_size), hn::Div(m, denominator), hn::Mul(weight, splat(s.decay)));
}

// The overloads differ in the arrays after the moments: none for a pass that writes only moments,
// one for an fp32 weight, and two for a bf16 weight with its remainder.
HWY_INLINE void advance_weight(const AdamScalars&, Vector, Vector) {}

HWY_INLINE void advance_weight(const AdamScalars& s, Vector m, Vector v, float* weight) {
  store(as_floats(canonical(advanced(s, load(weight), m, v))), weight);
}

HWY_INLINE void advance_weight(const AdamScalars& s, Vector m, Vector v, BFloat16* weight,
                               std::int16_t* remainder) {
  store_master(advanced(s, load_master(weight, remainder), m, v), weight, remainder);
}

HWY_INLINE Bits noise_from(std::uint32_t seed, std::size_t index) {
  const Bits counter = hn::Add(word(seed + static_cast<std::uint32_t>(index) * kSeedStride),
                               hn::Mul(hn::Iota(Words(), 0), word(kSeedStride)));
  const Bits mixed = hn::Mul(hn::Xor(counter, hn::ShiftRight<15>(counter)), word(kNoiseMultiplier));
  return hn::Xor(mixed, hn::ShiftRight<16>(mixed));
}

/// For moments in fp32 or bf16. `Moment` is const if they are only read.
struct FloatMoments {
  AdamScalars s;
  std::uint32_t seed;
  std::size_t done = 0;

  template <typename G, typename Moment, typename... Weight>
  HWY_INLINE void operator()(const G* g, Moment* exp_avg, Moment* exp_avg_sq, Weight*... weight) {
    Vector m = load(exp_avg);
    Vector v = load(exp_avg_sq);
    advance_moments(s, load(g), m, v);
    if constexpr (std::is_same_v<Moment, float>) {
      store(m, exp_avg);
      store(v, exp_avg_sq);
    } else if constexpr (std::is_same_v<Moment, BFloat16>) {
      const Bits noise = noise_from(seed, done);
      store_top_half(hn::Add(hn::BitCast(Words(), m), hn::ShiftRight<16>(noise)), exp_avg);
      store_top_half(hn::Add(hn::BitCast(Words(), v), hn::And(noise, word(0xffff))), exp_avg_sq);
      done += hn::Lanes(Floats());
    }
    advance_weight(s, m, v, weight...);
  }
};

template <typename Moment, typename G, typename... Weight>
void update_floats(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                   Weight*... weight) {
  FloatMoments body{segment.scalars, segment.seed};
  Moment* m = static_cast<Moment*>(arrays.exp_avg) + segment.first;
  Moment* v = static_cast<Moment*>(arrays.exp_avg_sq) + segment.first;
  // A core's own prefetcher does not keep up with five arrays, and starts cold at every task.
  constexpr std::size_t kElementsAhead = 512;
  for_each_vector<kElementsAhead>(segment.count, body, g, m, v, weight...);
}

HWY_INLINE Bits bits_on_rung(Bits rung, std::uint32_t ladder) {
  const Bits drop =
      hn::ShiftLeftSame(hn::Sub(rung, word(1)), static_cast<int>(ladder & kShiftBits));
  return hn::IfThenZeroElse(hn::Eq(rung, word(0)), hn::Sub(word(ladder | kShiftBits), drop));
}

/// One block of int8 moments between decoding and encoding. The lanes past its end hold zeros.
struct OpenBlock {
  alignas(64) std::array<float, kMomentBlock> m;
  alignas(64) std::array<std::uint32_t, kMomentBlock> v;
  alignas(64) std::array<std::uint32_t, kMomentBlock> noise;
  std::size_t count;
  BlockScale scale;
};

struct DecodeAndAdvance {
  AdamScalars s;
  BlockScale scale;
  OpenBlock* block;  ///< Null if the moments are only read.
  std::size_t done = 0;

  template <typename G, typename... Weight>
  HWY_INLINE void operator()(const G* g, const std::uint16_t* codes, Weight*... weight) {
    const auto code =
        hn::PromoteTo(Ints(), hn::LoadU(Shorts(), reinterpret_cast<const std::int16_t*>(codes)));
    const Bits bits = bits_on_rung(hn::And(hn::BitCast(Words(), code), word(0xff)), scale.ladder);
    const Vector level = hn::ConvertTo(Floats(), hn::ShiftRight<8>(code));
    const Bits unit = hn::ShiftLeft<23>(hn::Add(hn::ShiftRight<24>(bits), word(64)));
    Vector m = hn::Mul(hn::Mul(level, splat(scale.ratio_step)), as_floats(unit));
    Vector v = as_floats(bits);
    advance_moments(s, load(g), m, v);
    advance_weight(s, m, v, weight...);
    if (block == nullptr) return;
    hn::Store(m, Floats(), &block->m[done]);
    hn::Store(hn::BitCast(Words(), v), Words(), &block->v[done]);
    done += hn::Lanes(Floats());
  }
};

HWY_INLINE void choose_ladder(OpenBlock& block) {
  Bits most = word(0);
  Bits below_least = word(~0U);
  for (std::size_t i = 0; i < block.count; i += hn::Lanes(Floats())) {
    const Bits v = hn::Load(Words(), &block.v[i]);
    most = hn::Max(most, v);
    below_least = hn::Min(below_least, hn::Sub(v, word(1)));
  }
  block.scale.ladder = ladder_for(hn::GetLane(hn::MaxOfLanes(Words(), most)),
                                  hn::GetLane(hn::MinOfLanes(Words(), below_least)) + 1);
}

/// Turns the second moments into rungs and the first into ratios, and chooses the ratios' step.
HWY_INLINE void take_rungs(OpenBlock& block, std::uint32_t seed) {
  const std::uint32_t ladder = block.scale.ladder;
  const auto shift = static_cast<int>(ladder & kShiftBits);
  Vector most = splat(0);
  for (std::size_t i = 0; i < block.count; i += hn::Lanes(Floats())) {
    const Bits noise = noise_from(seed, i);
    const Bits v = hn::Load(Words(), &block.v[i]);
    const Bits below = hn::Sub(word(ladder | kShiftBits), v);
    const Bits drop =
        hn::ShiftRightSame(hn::Add(below, hn::And(noise, word((1U << shift) - 1))), shift);
    const Bits rung =
        hn::IfThenZeroElse(hn::Eq(v, word(0)), hn::Add(hn::Min(drop, word(kLongestDrop)), word(1)));
    const Bits exponent = hn::Sub(word(190), hn::ShiftRight<24>(bits_on_rung(rung, ladder)));
    const Vector ratio =
        hn::Mul(hn::Load(Floats(), &block.m[i]), as_floats(hn::ShiftLeft<23>(exponent)));
    most = hn::Max(most, hn::Abs(ratio));
    hn::Store(ratio, Floats(), &block.m[i]);
    hn::Store(rung, Words(), &block.v[i]);
    hn::Store(noise, Words(), &block.noise[i]);
  }
  block.scale.ratio_step = ratio_step_for(hn::GetLane(hn::MaxOfLanes(Floats(), most)));
}

struct WriteCodes {
  const OpenBlock& block;
  float steps = steps_in_one(block.scale.ratio_step);
  std::size_t done = 0;

  HWY_INLINE void operator()(std::uint16_t* codes) {
    const Bits noise = hn::ShiftRight<16>(hn::Load(Words(), &block.noise[done]));
    const Bits offset = hn::Or(word(kRatioOffset), hn::And(noise, word(0xfff0)));
    const Vector level = fused(hn::Load(Floats(), &block.m[done]), splat(steps), as_floats(offset));
    const Bits whole = hn::BitCast(Words(), hn::ConvertTo(Ints(), level));
    const Bits code = hn::Or(hn::ShiftLeft<8>(whole), hn::Load(Words(), &block.v[done]));
    store_low_half(hn::Xor(code, word(0x8000)), codes);
    done += hn::Lanes(Floats());
  }
};

/// Each stage of a block waits for a result of the stage before. Several blocks go through each
/// stage together, which keeps the core busy meanwhile.
constexpr std::size_t kBlocksAtOnce = 4;

template <typename G, typename... Weight>
void update_int8(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                 Weight*... weight) {
  std::uint16_t* codes = arrays.codes + segment.first;
  BlockScale* scales = arrays.scales + segment.first / kMomentBlock;
  const bool writes = arrays.pass != AdamPass::Weights;
  std::array<OpenBlock, kBlocksAtOnce> open;
  for (std::size_t start = 0; start < segment.count; start += kBlocksAtOnce * kMomentBlock) {
    const std::size_t blocks =
        std::min(kBlocksAtOnce, (segment.count - start + kMomentBlock - 1) / kMomentBlock);
    for (std::size_t i = 0, at = start; i < blocks; ++i, at += kMomentBlock) {
      open[i].count = std::min(kMomentBlock, segment.count - at);
      DecodeAndAdvance body{segment.scalars, scales[at / kMomentBlock],
                            writes ? &open[i] : nullptr};
      for_each_vector(open[i].count, body, g + at, static_cast<const std::uint16_t*>(codes + at),
                      (weight + at)...);
    }
    if (!writes) continue;
    for (std::size_t i = 0; i < blocks; ++i) choose_ladder(open[i]);
    for (std::size_t i = 0, at = start; i < blocks; ++i, at += kMomentBlock) {
      take_rungs(open[i], segment.part(at, 0).seed);
    }
    for (std::size_t i = 0, at = start; i < blocks; ++i, at += kMomentBlock) {
      WriteCodes body{open[i]};
      for_each_vector(open[i].count, body, codes + at);
      scales[at / kMomentBlock] = open[i].scale;
    }
  }
}

// These switch on the type themselves, because code for a SIMD target cannot be inlined into
// `with_type`.
template <typename... Operands>
void choose_moments(const AdamArrays& arrays, const AdamSegment& segment, Operands*... operands) {
  const bool writes = arrays.pass != AdamPass::Weights;
  switch (arrays.moments) {
    case MomentType::Float32:
      return writes ? update_floats<float>(arrays, segment, operands...)
                    : update_floats<const float>(arrays, segment, operands...);
    case MomentType::BFloat16:
      return writes ? update_floats<BFloat16>(arrays, segment, operands...)
                    : update_floats<const BFloat16>(arrays, segment, operands...);
    case MomentType::Int8:
      return update_int8(arrays, segment, operands...);
  }
}

template <typename G>
void choose_weights(const AdamArrays& arrays, const AdamSegment& segment) {
  const std::size_t at = segment.first;
  const G* g = static_cast<const G*>(arrays.gradient) + at;
  if (arrays.pass == AdamPass::Moments) return choose_moments(arrays, segment, g);
  switch (arrays.weight_dtype) {
    case DType::Float32:
      return choose_moments(arrays, segment, g, static_cast<float*>(arrays.weight) + at);
    case DType::BFloat16:
      return choose_moments(arrays, segment, g, static_cast<BFloat16*>(arrays.weight) + at,
                            arrays.remainder + at);
    case DType::Bytes:
      std::abort();
  }
}

void adamw_target(const AdamArrays& arrays, const AdamSegment& segment) {
  switch (arrays.gradient_dtype) {
    case DType::Float32:
      return choose_weights<float>(arrays, segment);
    case DType::BFloat16:
      return choose_weights<BFloat16>(arrays, segment);
    case DType::Bytes:
      std::abort();
  }
}

}  // namespace overspill::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace overspill::kernels::simd {

HWY_EXPORT(adamw_target);

void adamw(const AdamArrays& arrays, const AdamSegment& segment) {
  HWY_DYNAMIC_DISPATCH(adamw_target)(arrays, segment);
}

}  // namespace overspill::kernels::simd
#endif
