#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "overspill/dtype.h"

namespace overspill::kernels {

/// Note [The same bits everywhere]
/// The planner may run any arithmetic on the host or on a GPU, so both must give the same bits.
/// Each operation is IEEE's, rounded to nearest. Products are fused only where the source says so,
/// also on a CPU that must do that in software. Hardware that flushes denormals does so by
/// different rules, so that mode is off, and the update flushes the moments itself.
///
/// Squares are summed over blocks, so that a norm does not depend on how the work was split. A
/// block is read as rows of `kNormColumns`. Each column is summed from top to bottom. Then the
/// right half of those sums is added to the left half, again and again, until one is left.
inline constexpr std::size_t kNormBlock = 16384;
inline constexpr std::size_t kNormColumns = 2048;

/// The arithmetic of an update. `Adam` and SGD add the weight decay to the gradient.
enum class Form : std::uint32_t { AdamW, Adam, Sgd, MomentumSgd, NesterovSgd, None };

/// All that the schedules know of an optimizer.
struct FormSpec {
  int moments;     ///< How many it reads and writes.
  bool can_split;  ///< Into two passes, of which the second reads no weight. See `AdamPass`.
};

/// In the order of `Form`.
inline constexpr std::array kForms{FormSpec{2, true},  FormSpec{2, false}, FormSpec{0, false},
                                   FormSpec{1, false}, FormSpec{1, false}, FormSpec{0, true}};

constexpr const FormSpec& spec_of(Form form) {
  return kForms.at(static_cast<std::size_t>(form));
}

/// One step's scalars for one tensor, each formed in double and rounded once. For SGD, `beta1` is
/// the momentum, and `one_minus_beta1` is the share of the gradient that its buffer takes.
struct AdamScalars {
  float gradient_scale;
  float decay;  ///< 1 - lr * weight_decay
  float one_minus_beta1;
  float beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_root_correction2;  ///< 1 / sqrt(1 - beta2^t)
  float eps;
  float step_size;  ///< lr / (1 - beta1^t)
  float coupled_decay = 0;
  Form form = Form::AdamW;
};

struct AdamSettings {
  double lr, beta1, beta2, eps, weight_decay;
  Form form = Form::AdamW;
  double dampening = 0;
  bool maximize = false;
};

AdamScalars adam_scalars(const AdamSettings& settings, std::uint64_t step, double gradient_scale);

/// What an update writes. `Weights` and then `Moments` do the same arithmetic on the same inputs,
/// and together give what `Whole` gives.
enum class AdamPass : std::uint8_t { Whole, Weights, Moments };

/// Int8 moments share a scale in blocks of this many elements, counted from a tensor's start.
inline constexpr std::size_t kMomentBlock = 128;

/// See Note [Int8 moments].
struct BlockScale {
  std::uint32_t ladder;
  float ratio_step;
};

struct AdamArrays {
  void* weight;
  std::int16_t* remainder;  ///< Completes a bf16 weight to its fp32 master. Null for fp32.
  void* exp_avg;            ///< Null for int8 moments, as is `exp_avg_sq`.
  void* exp_avg_sq;
  const void* gradient;
  DType weight_dtype;
  DType gradient_dtype;
  AdamPass pass = AdamPass::Whole;  ///< `Moments` needs no weight and no remainder.
  MomentType moments = MomentType::Float32;
  std::uint16_t* codes = nullptr;  ///< Only for int8 moments, as is `scales`.
  BlockScale* scales = nullptr;
};

/// How far the seed of the rounding noise moves from one element to the next.
inline constexpr std::uint32_t kSeedStride = 0x9e3779b9U;

/// The elements of one tensor within the arrays. With int8 moments it starts at a block, and ends
/// with one or with the tensor.
struct AdamSegment {
  std::size_t first;
  std::size_t count;
  AdamScalars scalars;
  std::uint32_t seed = 0;  ///< Of its first element. See Note [Stochastic rounding].

  AdamSegment part(std::size_t offset, std::size_t elements) const {
    return {first + offset, elements, scalars,
            seed + static_cast<std::uint32_t>(offset) * kSeedStride};
  }
};

/// `sum = keep * sum + addend`. With `keep` at zero `sum` is not read, and a null addend is zero,
/// so this also copies, casts, scales and clears.
struct Accumulation {
  void* sum;
  const void* addend;
  std::size_t count;
  float keep;
  DType sum_dtype;
  DType addend_dtype;
};

/// Arithmetic on arrays. The host's table works before it returns and ignores `stream`. CUDA's
/// queues its work there, on device memory. Neither needs aligned arrays.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Updates each segment by its `Form`. SGD needs fp32 moments.
  virtual void adamw(const AdamArrays& arrays, std::span<const AdamSegment> segments,
                     void* stream) = 0;

  /// Takes many pieces at once, which is how a unit's gradients are packed.
  virtual void accumulate(std::span<const Accumulation> pieces, void* stream) = 0;

  /// Writes a sum for each block. It is not finite if a value is not, or if the sum overflows.
  virtual void sum_squares(const void* values, DType dtype, std::size_t count, double* sums,
                           void* stream) = 0;
};

}  // namespace overspill::kernels
