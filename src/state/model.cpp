#include "overspill/model.h"

#include <fmt/format.h>

#include "src/state/array.h"

namespace overspill {

std::uint64_t TensorSpec::elements() const {
  constexpr std::uint64_t kMost = std::uint64_t{1} << 44;
  std::uint64_t product = dtype == DType::Bytes ? detail::width_of_type(element_type) : 1;
  if (product == 0) {
    throw ConfigError(
        fmt::format("Tensor '{}' has the unknown element type '{:.40}'. Spell it as safetensors "
                    "does, or use U8.",
                    name, element_type));
  }
  for (const std::uint64_t extent : shape) {
    if (__builtin_mul_overflow(product, extent, &product) || product > kMost) {
      throw ConfigError(fmt::format("Tensor '{}' of shape [{}] has more than 2^44 elements.", name,
                                    fmt::join(shape, ", ")));
    }
  }
  return product;
}

std::uint64_t TensorSpec::stored_offset() const {
  return rows && !shape.empty() && shape[0] > 0 ? elements() / shape[0] * rows->first : 0;
}

std::vector<TensorId> trainable_tensors(const ModelSpec& model) {
  std::vector<TensorId> tensors;
  for (std::size_t unit = 0; unit < model.size(); ++unit) {
    for (std::size_t index = 0; index < model[unit].tensors.size(); ++index) {
      if (model[unit].tensors[index].trainable) tensors.push_back({unit, index});
    }
  }
  return tensors;
}

}  // namespace overspill
