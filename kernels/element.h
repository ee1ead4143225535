#pragma once

// The arithmetic of one element, for CUDA threads and for host code off the hot path.

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "kernels/kernels.h"

#ifdef __CUDACC__
#define OVERSPILL_ANYWHERE __host__ __device__ inline
#else
#define OVERSPILL_ANYWHERE inline
#endif

namespace overspill::kernels {

inline constexpr std::uint32_t kCanonicalNan = 0x7fc00000U;

/// Arithmetic on a denormal takes a hundred cycles on some x86 cores. So a denormal moment is
/// stored as zero, and a gradient counts as zero if it would add a denormal to the second moment.
/// When the second moment is zero, the first is zeroed too: divided by a tiny `eps`, it would be a
/// huge step.
inline constexpr float kLeastMoment = 0x1p-126F;
inline constexpr float kLeastGradient = 0x1p-58F;

OVERSPILL_ANYWHERE float from_bits(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// Gives every NaN the same bits. Rounding would turn some other NaNs into infinity or zero.
OVERSPILL_ANYWHERE std::uint32_t canonical_bits(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (bits & 0x7fffffffU) > 0x7f800000U ? kCanonicalNan : bits;
}

OVERSPILL_ANYWHERE float widen(float value) {
  return value;
}

OVERSPILL_ANYWHERE float widen(BFloat16 value) {
  return from_bits(static_cast<std::uint32_t>(value.bits) << 16);
}

OVERSPILL_ANYWHERE void narrow(float value, float& out) {
  out = value;
}

OVERSPILL_ANYWHERE void narrow(float value, BFloat16& out) {
  const std::uint32_t bits = canonical_bits(value);
  out.bits = static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

/// Splits an fp32 weight into its nearest bf16 and a remainder. Ties round away from zero, because
/// `join` could not undo ties-to-even with only 16 more bits.
OVERSPILL_ANYWHERE void split(float master, BFloat16& weight, std::int16_t& remainder) {
  const std::uint32_t bits = canonical_bits(master);
  weight.bits = static_cast<std::uint16_t>((bits + 0x8000U) >> 16);
  remainder = static_cast<std::int16_t>(bits & 0xffffU);
}

OVERSPILL_ANYWHERE float join(BFloat16 weight, std::int16_t remainder) {
  return from_bits((static_cast<std::uint32_t>(weight.bits) << 16) +
                   static_cast<std::uint32_t>(static_cast<std::int32_t>(remainder)));
}

OVERSPILL_ANYWHERE float zero_below(float least, float value) {
  return fabsf(value) < least ? 0 : value;
}

OVERSPILL_ANYWHERE float with_decay(const AdamScalars& s, float gradient, float weight) {
  return fmaf(s.coupled_decay, weight, gradient * s.gradient_scale);
}

OVERSPILL_ANYWHERE bool is_sgd(Form form) {
  return form != Form::AdamW && form != Form::Adam;
}

/// Returns the new weight. Plain SGD leaves `buffer` alone.
OVERSPILL_ANYWHERE float advance_by_sgd(const AdamScalars& s, float gradient, float weight,
                                        float& buffer) {
  float direction = with_decay(s, gradient, weight);
  if (s.form != Form::Sgd) {
    buffer = zero_below(kLeastMoment, fmaf(s.one_minus_beta1, direction, s.beta1 * buffer));
    buffer = from_bits(canonical_bits(buffer));
    direction = s.form == Form::NesterovSgd ? fmaf(s.beta1, buffer, direction) : buffer;
  }
  return from_bits(canonical_bits(fmaf(-s.step_size, direction, weight)));
}

/// PyTorch's order of operations, with the two forms of its `lerp`. The host's SIMD code does the
/// same: see Note [The same bits everywhere].
OVERSPILL_ANYWHERE void advance_moments(const AdamScalars& s, float gradient, float& exp_avg,
                                        float& exp_avg_sq, float weight = 0) {
  const float g =
      zero_below(kLeastGradient, s.form == Form::AdamW ? gradient * s.gradient_scale
                                                       : with_decay(s, gradient, weight));
  const float gap = g - exp_avg;
  const float mean =
      s.one_minus_beta1 < 0.5F ? fmaf(s.one_minus_beta1, gap, exp_avg) : fmaf(-s.beta1, gap, g);
  exp_avg_sq = zero_below(kLeastMoment, fmaf(s.one_minus_beta2 * g, g, s.beta2 * exp_avg_sq));
  exp_avg = exp_avg_sq == 0 ? 0 : zero_below(kLeastMoment, mean);
}

/// The moments must have been updated already.
OVERSPILL_ANYWHERE float advance_weight(const AdamScalars& s, float weight, float exp_avg,
                                        float exp_avg_sq) {
  const float denominator = fmaf(sqrtf(exp_avg_sq), s.inverse_root_correction2, s.eps);
  return from_bits(canonical_bits(fmaf(-s.step_size, exp_avg / denominator, weight * s.decay)));
}

/// Calls `body` with a value of the element type, to choose a template outside a loop.
template <typename Body>
auto with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::Float32:
      return body(float{});
    case DType::BFloat16:
      return body(BFloat16{});
    case DType::Bytes:
      break;
  }
  std::abort();  // The engine refuses other values where they come in.
}

}  // namespace overspill::kernels
