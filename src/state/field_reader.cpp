#include "src/state/field_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "kernels/element.h"
#include "overspill/error.h"

namespace overspill::detail {
namespace {

Plane plane_of(Field field) {
  switch (field) {
    case Field::Weight:
      return Plane::Weight;
    case Field::ExpAvg:
      return Plane::ExpAvg;
    case Field::ExpAvgSq:
      return Plane::ExpAvgSq;
  }
  throw ConfigError("A field is none of Field's values. Use one of those.");
}

/// A bf16 weight that has been updated is completed to its fp32 master.
std::vector<float> read_widened(Plane plane, ElementType stored, bool has_moments,
                                const Extent& part, const PlaneSource& source) {
  std::vector<float> values(part.count);
  switch (spec_of(stored).dtype.value()) {
    case DType::Float32:
      source(plane, part, values.data());
      break;
    case DType::BFloat16:
      std::vector<BFloat16> halves(part.count);
      std::vector<std::int16_t> remainders(part.count);
      source(plane, part, halves.data());
      if (has_moments && plane == Plane::Weight) source(Plane::Remainder, part, remainders.data());
      std::transform(halves.begin(), halves.end(), remainders.begin(), values.begin(),
                     kernels::join);
  }
  return values;
}

}  // namespace

Extent part_to_read(const TensorSpec& tensor, DType dtype, std::size_t bytes, std::uint64_t first) {
  const std::uint64_t elements = tensor.elements();
  const std::size_t width = spec_of(element_type(dtype)).width;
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
  const Plane plane = plane_of(field);
  const ElementType stored = spec_of(plane).type({weights}).value();
  if (stored == element_type(dtype)) return source(plane, part, out);

  for (const Extent& chunk : part.pieces(kChunkElements)) {
    const std::vector<float> values = read_widened(plane, stored, has_moments, chunk, source);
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
