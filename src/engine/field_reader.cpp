#include "src/engine/field_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "kernels/element.h"
#include "overspill/error.h"

namespace overspill::detail {

Extent part_to_read(const TensorSpec& tensor, DType dtype, std::size_t bytes, std::uint64_t first) {
  const std::uint64_t elements = tensor.elements();
  const std::size_t width = size_of(dtype);
  if (bytes % width != 0 || first > elements || bytes / width > elements - first) {
    throw ConfigError(fmt::format("'{}' has {} elements: {} bytes of {} from {} on are not in it.",
                                  tensor.name, elements, bytes, name_of(dtype), first));
  }
  return {first, bytes / width};
}

void read_field(Field field, DType weights, bool has_moments, const Extent& part, DType dtype,
                std::byte* out, const PlaneSource& source) {
  if (field != Field::Weight && !has_moments) {
    std::fill_n(out, part.count * size_of(dtype), std::byte{0});
    return;
  }
  const Plane moment = field == Field::ExpAvg ? Plane::ExpAvg : Plane::ExpAvgSq;
  const Plane plane = field == Field::Weight ? Plane::Weight : moment;
  if (plane_width(plane, weights) == size_of(dtype)) return source(plane, part, out);

  for (const Extent& chunk : part.pieces(kChunkElements)) {
    std::vector<float> values(chunk.count);
    if (dtype == DType::BFloat16) {
      source(plane, chunk, values.data());
    } else {
      std::vector<BFloat16> halves(chunk.count);
      std::vector<std::int16_t> remainders(chunk.count);
      source(plane, chunk, halves.data());
      if (has_moments) source(Plane::Remainder, chunk, remainders.data());
      std::transform(halves.begin(), halves.end(), remainders.begin(), values.begin(),
                     kernels::join);
    }
    kernels::with_type(dtype, [&](auto element) {
      for (const float value : values) {
        kernels::narrow(value, element);
        std::memcpy(out, &element, sizeof element);
        out += sizeof element;
      }
    });
  }
}

}  // namespace overspill::detail
