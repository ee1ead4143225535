#pragma once

// How moments are rounded to bf16 and to int8, for CUDA threads and host code off the hot path.
// Moments are always finite, since a step whose norm is not finite changes nothing.

#include "kernels/element.h"

namespace overspill::kernels {

/// Note [Stochastic rounding]
/// A second moment falls by 0.1% a step at most, which is less than half a step of bf16. Rounded to
/// nearest it would never fall. So compact moments are rounded up or down at random, with the odds
/// that keep their mean. The noise depends only on the tensor's name, its step and the element's
/// index, so no tile, shard or route changes a bit.
inline constexpr std::uint32_t kNoiseMultiplier = 0x85ebca6bU;

OVERSPILL_ANYWHERE std::uint32_t noise_at(std::uint32_t seed, std::size_t index) {
  const std::uint32_t counter = seed + static_cast<std::uint32_t>(index) * kSeedStride;
  const std::uint32_t mixed = (counter ^ (counter >> 15)) * kNoiseMultiplier;
  return mixed ^ (mixed >> 16);
}

OVERSPILL_ANYWHERE void round_moments(float exp_avg, float exp_avg_sq, std::uint32_t noise,
                                      BFloat16& m, BFloat16& v) {
  m.bits = static_cast<std::uint16_t>((canonical_bits(exp_avg) + (noise >> 16)) >> 16);
  v.bits = static_cast<std::uint16_t>((canonical_bits(exp_avg_sq) + (noise & 0xffffU)) >> 16);
}

/// Note [Int8 moments]
/// An element's code has the second moment in its low byte and the first in its high byte.
///
/// A float's bits grow like its logarithm. So a second moment is stored as a rung on a ladder of
/// bit patterns, which hangs from the block's largest value. Rung 0 means zero. The rungs are a
/// power of two apart, and as close as the block's range allows. A small value thus keeps its
/// relative precision, and is never rounded to zero, which would make its next step huge.
///
/// A first moment is divided by a power of two near the root of its second moment, and that ratio
/// is stored on a linear scale. Its error is then small beside its own element's gradients, however
/// large those of its neighbours are.
inline constexpr std::uint32_t kShiftBits = 31;    ///< The part of `ladder` that holds the spacing.
inline constexpr std::uint32_t kWidestShift = 20;  ///< Eight rungs for each factor of two.
inline constexpr std::uint32_t kLongestDrop = 254;

/// The bits of a float that is 128 plus a little. Twelve bits of rounding noise are put in bits 4
/// to 15, and bit 3 adds half of their last place, so that the noise has a mean of one half.
inline constexpr std::uint32_t kRatioOffset = 0x43000008U;

/// Takes the bits of a block's largest second moment, and of its least one above zero.
OVERSPILL_ANYWHERE std::uint32_t ladder_for(std::uint32_t most, std::uint32_t least) {
  const std::uint32_t spacing = ((most | kShiftBits) - least) / kLongestDrop;
  const std::uint32_t shift = (canonical_bits(static_cast<float>(spacing | 1)) >> 23) - 126;
  return (most & ~kShiftBits) | (shift < kWidestShift ? shift : kWidestShift);
}

OVERSPILL_ANYWHERE std::uint32_t rung_for(float exp_avg_sq, std::uint32_t ladder,
                                          std::uint32_t noise) {
  const std::uint32_t shift = ladder & kShiftBits;
  const std::uint32_t below = (ladder | kShiftBits) - canonical_bits(exp_avg_sq);
  const std::uint32_t drop = (below + (noise & ((1U << shift) - 1))) >> shift;
  return exp_avg_sq == 0 ? 0 : 1 + (drop < kLongestDrop ? drop : kLongestDrop);
}

OVERSPILL_ANYWHERE std::uint32_t bits_on_rung(std::uint32_t rung, std::uint32_t ladder) {
  return rung == 0 ? 0 : (ladder | kShiftBits) - ((rung - 1) << (ladder & kShiftBits));
}

OVERSPILL_ANYWHERE float ratio_for(float exp_avg, std::uint32_t rung, std::uint32_t ladder) {
  return exp_avg * from_bits((190 - (bits_on_rung(rung, ladder) >> 24)) << 23);
}

/// `most` is the largest of a block's ratios, without its sign.
OVERSPILL_ANYWHERE float ratio_step_for(float most) {
  return zero_below(0x1p-60F, most) / 127;
}

OVERSPILL_ANYWHERE float steps_in_one(float ratio_step) {
  return ratio_step == 0 ? 0 : 1 / ratio_step;
}

OVERSPILL_ANYWHERE std::uint16_t code_for(float ratio, float steps_in_one, std::uint32_t rung,
                                          std::uint32_t noise) {
  const float level =
      fmaf(ratio, steps_in_one, from_bits(kRatioOffset | ((noise >> 16) & 0xfff0U)));
  const std::uint32_t whole = level >= 0 ? static_cast<std::uint32_t>(level) : 128;  // If NaN.
  return static_cast<std::uint16_t>(((whole ^ 128) << 8) | rung);
}

OVERSPILL_ANYWHERE void decode(std::uint16_t code, const BlockScale& scale, float& exp_avg,
                               float& exp_avg_sq) {
  const std::uint32_t bits = bits_on_rung(code & 0xffU, scale.ladder);
  const auto level = static_cast<float>(static_cast<std::int8_t>(code >> 8));
  exp_avg = level * scale.ratio_step * from_bits(((bits >> 24) + 64) << 23);
  exp_avg_sq = from_bits(bits);
}

/// The extremes of some second moments, as bits.
struct Range {
  std::uint32_t most = 0;
  std::uint32_t below_least = ~0U;  ///< One less, so that zero wraps round and is left out.

  OVERSPILL_ANYWHERE void include(const Range& other) {
    if (other.most > most) most = other.most;
    if (other.below_least < below_least) below_least = other.below_least;
  }
  OVERSPILL_ANYWHERE void include(float value) {
    include(Range{canonical_bits(value), canonical_bits(value) - 1});
  }
  OVERSPILL_ANYWHERE std::uint32_t ladder() const { return ladder_for(most, below_least + 1); }
};

/// Encodes up to `kMomentBlock` moments.
inline BlockScale encode_block(const float* exp_avg, const float* exp_avg_sq, std::size_t count,
                               std::uint32_t seed, std::uint16_t* codes) {
  Range range;
  for (std::size_t i = 0; i < count; ++i) range.include(exp_avg_sq[i]);
  const std::uint32_t ladder = range.ladder();
  float most = 0;
  for (std::size_t i = 0; i < count; ++i) {
    codes[i] = static_cast<std::uint16_t>(rung_for(exp_avg_sq[i], ladder, noise_at(seed, i)));
    most = fmaxf(most, fabsf(ratio_for(exp_avg[i], codes[i], ladder)));
  }
  const float step = ratio_step_for(most);
  for (std::size_t i = 0; i < count; ++i) {
    codes[i] = code_for(ratio_for(exp_avg[i], codes[i], ladder), steps_in_one(step), codes[i],
                        noise_at(seed, i));
  }
  return {ladder, step};
}

}  // namespace overspill::kernels
