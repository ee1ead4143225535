#include "tests/ptx/comparisons.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/work.h"
#include "kernels/host/host_kernels.h"
#include "tests/cpp/support/values.h"
#include "tests/ptx/gpu.h"

namespace overspill::ptx {
namespace {

using kernels::AdamPass;
using kernels::Form;
using kernels::Kernels;
using test::awkward_values;
using test::kDTypes;
using test::stored_as;

struct Array {
  const char* name;
  std::size_t width;
  test::Bytes bytes;
  bool is_vectors = true;  ///< Otherwise it has one value for a block of elements.
};

/// A kernel's arrays. The vectors' memory is aligned to 16 bytes.
class Memory {
 public:
  Memory(const Shape& shape, std::vector<Array> arrays)
      : shape_(shape), arrays_(std::move(arrays)) {
    for (Array& array : arrays_) array.bytes.insert(array.bytes.begin(), skew_of(array), {});
  }

  template <typename T = std::byte>
  T* at(std::string_view name, std::size_t element = 0) {
    Array& array = *std::ranges::find(arrays_, name, &Array::name);
    return reinterpret_cast<T*>(array.bytes.data() + skew_of(array) + element * array.width);
  }

  using Call = std::function<void(Kernels&, Memory&)>;

  /// Leaves the result here, so that calls can build on each other.
  void compare(const std::string& variant, const Call& call) {
    static const auto kHost = kernels::make_host_kernels(1);
    Memory expected = *this;
    call(*kHost, expected);
    std::vector<std::span<std::byte>> spans;
    spans.reserve(arrays_.size());
    for (Array& array : arrays_) spans.push_back(std::span(array.bytes).subspan(skew_of(array)));
    Gpu& gpu = Gpu::current();
    gpu.map(spans);
    call(*kernels::make_cuda_kernels(), *this);

    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      const Array& array = arrays_[i];
      const auto other = std::ranges::mismatch(array.bytes, expected.arrays_[i].bytes).in1;
      if (other != array.bytes.end()) {
        throw Fault(fmt::format("other bits than the host's at byte {} of {}, in {}",
                                other - array.bytes.begin(), array.name, variant));
      }
      if (array.is_vectors && shape_.is_whole_vectors() && gpu.narrowest(i) < 16) {
        throw Fault(fmt::format("a narrow access: {} bytes of {}, in {}", gpu.narrowest(i),
                                array.name, variant));
      }
    }
  }

 private:
  std::size_t skew_of(const Array& array) const { return shape_.skew * array.width; }

  Shape shape_;
  std::vector<Array> arrays_;
};

/// Each starts at a block of moments. The last one ends with the arrays, so that reading past it
/// is a fault.
std::vector<kernels::AdamSegment> segments_of(const Shape& shape) {
  std::vector<kernels::AdamSegment> segments;
  std::size_t first = 0;
  for (const std::size_t length : shape.lengths) {
    segments.push_back({first, length, {}});
    first += (length / kernels::kMomentBlock + 1) * kernels::kMomentBlock;
  }
  return segments;
}

std::size_t elements_of(const Shape& shape) {
  return segments_of(shape).back().first + shape.lengths.back();
}

Array filled(const char* name, DType dtype, const std::vector<float>& values) {
  return {name, size_of(dtype), stored_as(dtype, values)};
}

Array zeroed(const char* name, std::size_t width, std::size_t count, bool is_vectors = true) {
  return {name, width, test::Bytes(width * count), is_vectors};
}

/// Calls `body` with the dtypes of two arrays.
void for_dtypes(const Shape& shape, const std::function<void(DType, DType)>& body) {
  if (!shape.every_variant) return body(DType::BFloat16, DType::BFloat16);
  for (const DType first : kDTypes) {
    for (const DType second : kDTypes) body(first, second);
  }
}

/// Steps from zero moments, in one pass and in two, and with both forms of the first moment.
void compare_steps(const Shape& shape, MomentType moments, DType dtype, DType gradient_dtype,
                   Form form) {
  const std::size_t count = elements_of(shape);
  const std::size_t width = moments == MomentType::Float32 ? 4 : 2;
  std::vector<float> weights = awkward_values(count, 1);
  // Adam's decay would put a NaN in the moments, where it has no fixed bits. A weight of zero with
  // a negative remainder is one too.
  const auto remainders = form == Form::Adam ? std::vector<float>(count) : awkward_values(count, 2);
  if (form != Form::Adam) std::ranges::copy(std::array{NAN, INFINITY}, weights.end() - 2);
  Memory memory(
      shape, {filled("weight", dtype, weights), filled("remainder", DType::BFloat16, remainders),
              zeroed("exp_avg", width, count), zeroed("exp_avg_sq", width, count),
              zeroed("codes", 2, count),
              zeroed("scales", sizeof(kernels::BlockScale), (count - 1) / kernels::kMomentBlock + 1,
                     false),
              zeroed("gradient", size_of(gradient_dtype), count)});
  std::vector<kernels::AdamSegment> segments = segments_of(shape);
  for (unsigned step = 1; step <= (shape.every_variant ? 3 : 1); ++step) {
    std::ranges::copy(stored_as(gradient_dtype, awkward_values(count, 2 + step)),
                      memory.at("gradient"));
    for (kernels::AdamSegment& segment : segments) {
      segment.scalars = kernels::adam_scalars(
          {0.1, step < 3 ? 0.9 : 0.2, 0.99, 1e-8, 0.3, form, 0.25}, step, 0.7);
      segment.seed = step * 0x12345679U + static_cast<std::uint32_t>(segment.first);
    }
    for (const AdamPass pass : step == 2 && spec_of(form).can_split
                                   ? std::vector{AdamPass::Weights, AdamPass::Moments}
                                   : std::vector{AdamPass::Whole}) {
      const std::string variant = fmt::format(
          "form {}, step {} of {} weights, {} gradients and {} moments", static_cast<int>(form),
          step, name_of(dtype), name_of(gradient_dtype), name_of(moments));
      memory.compare(variant, [&](Kernels& table, Memory& m) {
        table.adamw({m.at("weight"), m.at<std::int16_t>("remainder"), m.at("exp_avg"),
                     m.at("exp_avg_sq"), m.at("gradient"), dtype, gradient_dtype, pass, moments,
                     m.at<std::uint16_t>("codes"), m.at<kernels::BlockScale>("scales")},
                    segments, nullptr);
      });
    }
  }
}

}  // namespace

bool Shape::is_whole_vectors() const {
  return skew == 0 && std::ranges::all_of(lengths, [](std::size_t length) {
           return length % kernels::cuda::kVector == 0;
         });
}

void compare_adamw(const Shape& shape) {
  for (const MomentType moments : {MomentType::Float32, MomentType::BFloat16, MomentType::Int8}) {
    for_dtypes(shape, [&](DType dtype, DType gradient_dtype) {
      compare_steps(shape, moments, dtype, gradient_dtype, Form::AdamW);
    });
    if (shape.every_variant)
      compare_steps(shape, moments, DType::BFloat16, DType::Float32, Form::Adam);
  }
  if (!shape.every_variant) return;
  for (const Form form : {Form::Sgd, Form::MomentumSgd, Form::NesterovSgd}) {
    for (const DType dtype : kDTypes) compare_steps(shape, MomentType::Float32, dtype, dtype, form);
  }
}

void compare_accumulate(const Shape& shape) {
  const std::size_t count = elements_of(shape);
  for_dtypes(shape, [&](DType dtype, DType addend_dtype) {
    Memory memory(shape, {filled("sum", dtype, awkward_values(count, 1)),
                          filled("addend", addend_dtype, awkward_values(count, 2))});
    for (const auto& way : {std::pair{0.3F, true}, {0.3F, false}, {0.0F, true}, {0.0F, false}}) {
      const std::string variant = fmt::format("{} * {} + {}", way.first, name_of(dtype),
                                              way.second ? name_of(addend_dtype) : "nothing");
      memory.compare(variant, [&](Kernels& table, Memory& m) {
        std::vector<kernels::Accumulation> pieces;
        for (const kernels::AdamSegment& segment : segments_of(shape)) {
          pieces.push_back({m.at("sum", segment.first),
                            way.second ? m.at("addend", segment.first) : nullptr, segment.count,
                            way.first, dtype, addend_dtype});
        }
        table.accumulate(pieces, nullptr);
      });
    }
  });
}

void compare_sum_squares(const Shape& shape) {
  for (const DType dtype : kDTypes) {
    for (const std::size_t count : shape.lengths) {
      const std::size_t blocks = (count + kernels::kNormBlock - 1) / kernels::kNormBlock;
      Memory memory(shape, {filled("values", dtype, awkward_values(count, 1)),
                            zeroed("sums", sizeof(double), blocks, false)});
      memory.compare(
          fmt::format("{} of {}", count, name_of(dtype)), [&](Kernels& table, Memory& m) {
            table.sum_squares(m.at("values"), dtype, count, m.at<double>("sums"), nullptr);
          });
    }
  }
}

}  // namespace overspill::ptx
