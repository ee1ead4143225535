#pragma once

#include <functional>

#include "overspill/checkpoint.h"
#include "src/state/planes.h"

namespace overspill::detail {

/// Bounds the temporary copies that conversions and broadcasts make.
inline constexpr std::uint64_t kChunkElements = std::uint64_t{1} << 21;

/// Copies elements of a plane as they are stored.
using PlaneSource = std::function<void(Plane plane, const Extent& part, void* out)>;

/// The elements that a caller's buffer asks for. Throws ConfigError if they are not in the tensor.
Extent part_to_read(const TensorSpec& tensor, DType dtype, std::size_t bytes, std::uint64_t first);

/// Makes a field, in any dtype, from the planes that hold it. `stored` counts as trainable once it
/// has moments.
void read_field(Field field, const FlatKind& stored, const Extent& part, DType dtype,
                std::byte* out, const PlaneSource& source);

/// Writes a plane's part of up to one block of moments. `seed` is that of `rounding_seed`.
void encode_moments(const TypedPlane& plane, const float* m, const float* v, std::size_t count,
                    std::uint32_t seed, std::byte* out);

}  // namespace overspill::detail
