#include "src/state/field_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "kernels/compact.h"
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
    case Field::Gradient:
      return Plane::Gradient;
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
    case DType::Bytes:
      throw Error("Internal error: bytes have no value.");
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

std::vector<float> read_decoded(Field field, const Extent& part, const PlaneSource& source) {
  constexpr std::uint64_t kBlock = kernels::kMomentBlock;
  const std::uint64_t skipped = part.first % kBlock;
  std::vector<std::uint16_t> codes(part.count);
  std::vector<kernels::BlockScale> scales(round_up(skipped + part.count, kBlock) / kBlock);
  source(Plane::MomentCodes, part, codes.data());
  source(Plane::MomentScales, {part.first - skipped, skipped + part.count}, scales.data());
  std::vector<float> values(part.count);
  for (std::size_t i = 0; i < values.size(); ++i) {
    float exp_avg = 0;
    float exp_avg_sq = 0;
    kernels::decode(codes[i], scales[(skipped + i) / kBlock], exp_avg, exp_avg_sq);
    values[i] = field == Field::ExpAvg ? exp_avg : exp_avg_sq;
  }
  return values;
}

}  // namespace

void encode_moments(const TypedPlane& plane, const float* m, const float* v, std::size_t count,
                    std::uint32_t seed, std::byte* out) {
  const bool first = plane.plane == Plane::ExpAvg;
  const auto give = [&](const void* from) { std::memcpy(out, from, plane.bytes_of(count)); };
  if (plane.type == ElementType::Float32) return give(first ? m : v);
  if (plane.type == ElementType::BFloat16) {
    std::array<BFloat16, kernels::kMomentBlock> short_m;
    std::array<BFloat16, kernels::kMomentBlock> short_v;
    for (std::size_t i = 0; i < count; ++i) {
      kernels::round_moments(m[i], v[i], kernels::noise_at(seed, i), short_m[i], short_v[i]);
    }
    return give(first ? short_m.data() : short_v.data());
  }
  std::array<std::uint16_t, kernels::kMomentBlock> codes{};
  const kernels::BlockScale scale = kernels::encode_block(m, v, count, seed, codes.data());
  plane.plane == Plane::MomentCodes ? give(codes.data()) : give(&scale);
}

Extent part_to_read(const TensorSpec& tensor, DType dtype, std::size_t bytes, std::uint64_t first) {
  const std::uint64_t elements = tensor.elements();
  const std::size_t width = spec_of(element_type(dtype)).width;
  if ((dtype == DType::Bytes) != (tensor.dtype == DType::Bytes)) {
    throw ConfigError(
        fmt::format("'{0}' is held as {1}, and cannot be read as {2}. Read it as {1}.", tensor.name,
                    name_of(tensor.dtype), name_of(dtype)));
  }
  if (bytes % width != 0 || first > elements || bytes / width > elements - first) {
    throw ConfigError(fmt::format("'{}' has {} elements: {} bytes of {} from {} on are not in it.",
                                  tensor.name, elements, bytes, name_of(dtype), first));
  }
  return {first, bytes / width};
}

void read_field(Field field, const FlatKind& stored, const Extent& part, DType dtype,
                std::byte* out, const PlaneSource& source) {
  if ((field != Field::Weight && !stored.trainable) ||
      (field == Field::ExpAvgSq && stored.moment_count < 2)) {
    std::fill_n(out, part.count * size_of(dtype), std::byte{0});
    return;
  }
  const Plane plane = plane_of(field);
  const std::optional<ElementType> type = spec_of(plane).type(stored);
  if (type == element_type(dtype)) return source(plane, part, out);

  for (const Extent& chunk : part.pieces(kChunkElements)) {
    const std::vector<float> values =
        type ? read_widened(plane, *type, stored.trainable, chunk, source)
             : read_decoded(field, chunk, source);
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
