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
  v = fused(hn::Mul(splat(s.one_minus_beta2), g), g, hn::Mul(splat(s.beta2), v));
  const auto vanishes = hn::Lt(v, splat(kLeastMoment));
  v = hn::IfThenZeroElse(vanishes, v);
  m = hn::IfThenZeroElse(hn::Or(vanishes, hn::Lt(hn::Abs(mean), splat(kLeastMoment))), mean);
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

/// A core's own prefetcher does not keep up with five arrays, and starts cold at every task.
constexpr std::size_t kElementsAhead = 512;

/// `noise_at` for one vector of elements after another.
class Noise {
 public:
  explicit HWY_INLINE Noise(std::uint32_t seed)
      : counter_(hn::Add(word(seed), hn::Mul(hn::Iota(Words(), 0), word(kSeedStride)))) {}

  HWY_INLINE Bits next() {
    const Bits mixed =
        hn::Mul(hn::Xor(counter_, hn::ShiftRight<15>(counter_)), word(kNoiseMultiplier));
    counter_ =
        hn::Add(counter_, word(static_cast<std::uint32_t>(hn::Lanes(Words())) * kSeedStride));
    return hn::Xor(mixed, hn::ShiftRight<16>(mixed));
  }

 private:
  Bits counter_;
};

/// For moments in fp32 or bf16. `Moment` is const if they are only read.
struct FloatMoments {
  AdamScalars s;
  Noise noises;

  template <typename G, typename Moment, typename... Weight>
  HWY_INLINE void operator()(const G* g, Moment* exp_avg, Moment* exp_avg_sq, Weight*... weight) {
    Vector m = load(exp_avg);
    Vector v = load(exp_avg_sq);
    advance_moments(s, load(g), m, v);
    if constexpr (std::is_same_v<Moment, float>) {
      store(m, exp_avg);
      store(v, exp_avg_sq);
    } else if constexpr (std::is_same_v<Moment, BFloat16>) {
      const Bits noise = noises.next();
      store_top_half(hn::Add(hn::BitCast(Words(), m), hn::ShiftRight<16>(noise)), exp_avg);
      store_top_half(hn::Add(hn::BitCast(Words(), v), hn::And(noise, word(0xffff))), exp_avg_sq);
    }
    advance_weight(s, m, v, weight...);
  }
};

template <typename Moment, typename G, typename... Weight>
void update_floats(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                   Weight*... weight) {
  FloatMoments body{segment.scalars, Noise(segment.seed)};
  Moment* m = static_cast<Moment*>(arrays.exp_avg) + segment.first;
  Moment* v = static_cast<Moment*>(arrays.exp_avg_sq) + segment.first;
  for_each_vector<kElementsAhead>(segment.count, body, g, m, v, weight...);
}

/// One block of int8 moments between decoding and encoding. See Note [Int8 moments].
struct OpenBlock {
  alignas(64) std::array<float, kMomentBlock> m;
  alignas(64) std::array<std::uint32_t, kMomentBlock> v;
  alignas(64) std::array<float, kMomentBlock> offset;
};

/// Half the exponent of a second moment, in the place of a float's exponent.
HWY_INLINE Bits half_exponent(Bits bits) {
  return hn::And(hn::ShiftRight<1>(bits), word(127U << 23));
}

/// Decodes and advances the moments, and returns the ladder for the new ones.
template <typename G>
HWY_INLINE std::uint32_t open_block(const AdamScalars& s, BlockScale scale, OpenBlock& block,
                                    const std::uint16_t* codes, const G* g) {
  const std::uint32_t shift = scale.ladder & kShiftBits;
  const Bits above_top = word((scale.ladder | kShiftBits) + (1U << shift));
  Bits most = word(0);
  Bits below_least = word(~0U);
  for (std::size_t i = 0; i < kMomentBlock; i += hn::Lanes(Floats())) {
    const auto code = hn::PromoteTo(
        Ints(), hn::LoadU(Shorts(), reinterpret_cast<const std::int16_t*>(codes + i)));
    const Bits rung = hn::And(hn::BitCast(Words(), code), word(0xff));
    const Bits bits =
        hn::IfThenZeroElse(hn::Eq(rung, word(0)), hn::Sub(above_top, hn::Shl(rung, word(shift))));
    const Vector level = hn::ConvertTo(Floats(), hn::ShiftRight<8>(code));
    const Bits unit = hn::Add(half_exponent(bits), word(64U << 23));
    Vector m = hn::Mul(hn::Mul(level, splat(scale.ratio_step)), as_floats(unit));
    Vector v = as_floats(bits);
    advance_moments(s, load(g + i), m, v);
    const Bits v_bits = hn::BitCast(Words(), v);
    most = hn::Max(most, v_bits);
    below_least = hn::Min(below_least, hn::Sub(v_bits, word(1)));
    hn::Store(m, Floats(), &block.m[i]);
    hn::Store(v_bits, Words(), &block.v[i]);
  }
  return ladder_for(hn::GetLane(hn::MaxOfLanes(Words(), most)),
                    hn::GetLane(hn::MinOfLanes(Words(), below_least)) + 1);
}

/// Updates the weights. While the core divides for that, it turns the second moments into rungs
/// and the first into ratios. Returns the ratios' step.
template <bool Writes, typename... Weight>
HWY_INLINE float advance_block(const AdamScalars& s, OpenBlock& block, std::uint32_t ladder,
                               Noise& noises, Weight*... weight) {
  const Bits top = word(ladder | kShiftBits);
  const Bits shift = word(ladder & kShiftBits);
  const Bits under_a_rung = word((1U << (ladder & kShiftBits)) - 1);
  Vector most = splat(0);
  for (std::size_t i = 0; i < kMomentBlock; i += hn::Lanes(Floats())) {
    const Bits v = hn::Load(Words(), &block.v[i]);
    const Vector m = hn::Load(Floats(), &block.m[i]);
    advance_weight(s, m, as_floats(v), (weight + i)...);
    if (!Writes) continue;
    const Bits noise = noises.next();
    const Bits below = hn::Add(hn::Sub(top, v), hn::And(noise, under_a_rung));
    const Bits drop = hn::Min(hn::Shr(below, shift), word(kLongestDrop));
    const Bits inverse_unit =
        hn::Sub(word(190U << 23), half_exponent(hn::Sub(top, hn::Shl(drop, shift))));
    const Vector ratio = hn::Mul(m, as_floats(inverse_unit));
    most = hn::Max(most, hn::Abs(ratio));
    const Bits offset = hn::OrAnd(word(kRatioOffset), hn::ShiftRight<16>(noise), word(0xfff0));
    hn::Store(ratio, Floats(), &block.m[i]);
    const Bits rung = hn::Min(v, hn::Add(drop, word(1)));  // Any `v` but zero is above 255.
    hn::Store(rung, Words(), &block.v[i]);
    hn::Store(as_floats(offset), Floats(), &block.offset[i]);
  }
  return ratio_step_for(hn::GetLane(hn::MaxOfLanes(Floats(), most)));
}

HWY_INLINE void write_codes(const OpenBlock& block, float ratio_step, std::uint16_t* codes) {
  const Vector steps = splat(steps_in_one(ratio_step));
  for (std::size_t i = 0; i < kMomentBlock; i += hn::Lanes(Floats())) {
    const Vector level =
        fused(hn::Load(Floats(), &block.m[i]), steps, hn::Load(Floats(), &block.offset[i]));
    // The sum moves the level to the float's second byte, and makes it signed.
    const Vector placed = hn::Add(hn::Trunc(level), splat(0x1p15F + 128));
    store_low_half(hn::Or(hn::BitCast(Words(), placed), hn::Load(Words(), &block.v[i])), codes + i);
  }
}

template <typename... T>
HWY_INLINE void prefetch_block(std::size_t at, const T*... arrays) {
  for (std::size_t i = at; i < at + kMomentBlock; i += kMostLanes) (hwy::Prefetch(arrays + i), ...);
}

/// Each stage of a block waits for a result of the stage before. So three blocks are open at once,
/// each at another stage, which keeps the core busy meanwhile.
template <bool Writes, typename G, typename... Weight>
void update_blocks(const AdamScalars s, std::uint32_t seed, std::size_t blocks, BlockScale* scales,
                   std::uint16_t* codes, const G* g, Weight*... weight) {
  std::array<OpenBlock, 4> open;
  Noise noises(seed);
  for (std::size_t i = 0; i < blocks + 2; ++i) {
    const std::size_t at = i * kMomentBlock;
    if (at + kElementsAhead < blocks * kMomentBlock) {
      prefetch_block(at + kElementsAhead, codes, g, weight...);
    }
    if (i < blocks) {
      const std::uint32_t ladder = open_block(s, scales[i], open[i % 4], codes + at, g + at);
      if (Writes) scales[i].ladder = ladder;
    }
    if (i >= 1 && i <= blocks) {
      const float step = advance_block<Writes>(s, open[(i - 1) % 4], scales[i - 1].ladder, noises,
                                               (weight + at - kMomentBlock)...);
      if (Writes) scales[i - 1].ratio_step = step;
    }
    if (Writes && i >= 2) {
      write_codes(open[(i - 2) % 4], scales[i - 2].ratio_step, codes + at - 2 * kMomentBlock);
    }
  }
}

template <bool Writes, typename G, typename... Weight>
void update_int8(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                 Weight*... weight) {
  std::uint16_t* codes = arrays.codes + segment.first;
  BlockScale* scales = arrays.scales + segment.first / kMomentBlock;
  const std::size_t blocks = segment.count / kMomentBlock;
  update_blocks<Writes>(segment.scalars, segment.seed, blocks, scales, codes, g, weight...);
  const std::size_t at = blocks * kMomentBlock;
  const std::size_t rest = segment.count - at;
  if (rest == 0) return;
  update_blocks<Writes>(segment.scalars, segment.part(at, rest).seed, 1, scales + blocks,
                        Tail<std::uint16_t, kMomentBlock>(codes + at, rest).data(),
                        Tail<const G, kMomentBlock>(g + at, rest).data(),
                        Tail<Weight, kMomentBlock>(weight + at, rest).data()...);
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
      return writes ? update_int8<true>(arrays, segment, operands...)
                    : update_int8<false>(arrays, segment, operands...);
  }
}

HWY_INLINE Vector load_master(const float* weight) {
  return load(weight);
}

HWY_INLINE void store_master(Vector master, float* weight) {
  store(as_floats(canonical(master)), weight);
}

HWY_INLINE Vector with_decay(const AdamScalars& s, Vector gradient, Vector weight) {
  return fused(splat(s.coupled_decay), weight, hn::Mul(gradient, splat(s.gradient_scale)));
}

struct PlainSgd {
  AdamScalars s;

  template <typename G, typename... Weight>
  HWY_INLINE void operator()(const G* g, Weight*... weight) const {
    const Vector w = load_master(weight...);
    store_master(fused(splat(-s.step_size), with_decay(s, load(g), w), w), weight...);
  }
};

struct MomentumSgd {
  AdamScalars s;

  template <typename G, typename... Weight>
  HWY_INLINE void operator()(const G* gradient, float* buffer, Weight*... weight) const {
    const Vector w = load_master(weight...);
    const Vector g = with_decay(s, load(gradient), w);
    const Vector kept = hn::Mul(splat(s.beta1), load(buffer));
    const Vector b = zero_below(kLeastMoment, fused(splat(s.one_minus_beta1), g, kept));
    store(as_floats(canonical(b)), buffer);
    const Vector direction = s.form == Form::NesterovSgd ? fused(splat(s.beta1), b, g) : b;
    store_master(fused(splat(-s.step_size), direction, w), weight...);
  }
};

struct AddDecay {
  AdamScalars s;

  template <typename G, typename... Weight>
  HWY_INLINE void operator()(float* sum, const G* g, const Weight*... weight) const {
    store(with_decay(s, load(g), load_master(weight...)), sum);
  }
};

/// Adds the decay to a chunk of gradients, which AdamW's loop then takes from the cache. So that
/// loop needs no branch for it.
template <typename G, typename... Weight>
void update_with_decay(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                       Weight*... weight) {
  alignas(64) std::array<float, 16 * kMomentBlock> sums;
  const AddDecay body{segment.scalars};
  for (std::size_t at = 0; at < segment.count; at += sums.size()) {
    AdamSegment chunk = segment.part(at, std::min(sums.size(), segment.count - at));
    chunk.scalars.gradient_scale = 1;
    for_each_vector(chunk.count, body, sums.data(), g + at,
                    static_cast<const Weight*>(weight + at)...);
    choose_moments(arrays, chunk, static_cast<const float*>(sums.data()), (weight + at)...);
  }
}

template <typename G, typename... Weight>
void choose_form(const AdamArrays& arrays, const AdamSegment& segment, const G* g,
                 Weight*... weight) {
  const Form form = segment.scalars.form;
  if (form == Form::AdamW) return choose_moments(arrays, segment, g, weight...);
  if (form == Form::Adam) return update_with_decay(arrays, segment, g, weight...);
  if (form == Form::Sgd) {
    const PlainSgd body{segment.scalars};
    return for_each_vector<kElementsAhead>(segment.count, body, g, weight...);
  }
  const MomentumSgd body{segment.scalars};
  float* buffer = static_cast<float*>(arrays.exp_avg) + segment.first;
  for_each_vector<kElementsAhead>(segment.count, body, g, buffer, weight...);
}

template <typename G>
void choose_weights(const AdamArrays& arrays, const AdamSegment& segment) {
  const std::size_t at = segment.first;
  const G* g = static_cast<const G*>(arrays.gradient) + at;
  if (arrays.pass == AdamPass::Moments) return choose_moments(arrays, segment, g);
  switch (arrays.weight_dtype) {
    case DType::Float32:
      return choose_form(arrays, segment, g, static_cast<float*>(arrays.weight) + at);
    case DType::BFloat16:
      return choose_form(arrays, segment, g, static_cast<BFloat16*>(arrays.weight) + at,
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
