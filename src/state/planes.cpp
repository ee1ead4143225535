#include "src/state/planes.h"

#include <xxhash.h>

namespace overspill::detail {

ByRole<bool> replicated_at(int stage, int ranks) {
  ByRole<bool> replicated;
  for (const RoleSpec& spec : kRoles) {
    replicated[spec.role] = ranks > 1 && stage < spec.first_sharding_stage;
  }
  return replicated;
}

Array& PlaneArrays::operator[](Plane plane) {
  return this->*spec_of(plane).array;
}

const Array& PlaneArrays::operator[](Plane plane) const {
  return this->*spec_of(plane).array;
}

MomentType PlaneArrays::moment_type() const {
  if (!moment_codes.empty()) return MomentType::Int8;
  return exp_avg.type == ElementType::BFloat16 ? MomentType::BFloat16 : MomentType::Float32;
}

DType widened(DType dtype, Precision precision) {
  return precision == Precision::Float32 ? DType::Float32 : dtype;
}

std::optional<ElementType> remainder_type(const FlatKind& flat) {
  switch (flat.dtype) {
    case DType::Float32:
    case DType::Bytes:
      break;
    case DType::BFloat16:
      return ElementType::Int16;
  }
  return std::nullopt;
}

std::optional<ElementType> float_moment_type(const FlatKind& flat) {
  switch (flat.moments) {
    case MomentType::Float32:
      return ElementType::Float32;
    case MomentType::BFloat16:
      return ElementType::BFloat16;
    case MomentType::Int8:
      break;
  }
  return std::nullopt;
}

std::vector<TypedPlane> planes_of(const FlatKind& flat) {
  std::vector<TypedPlane> planes;
  planes.reserve(kPlanes.size());
  for (const PlaneSpec& spec : kPlanes) {
    if (!flat.trainable && spec.role != Role::Weights) continue;
    if (const auto type = spec.type(flat)) planes.push_back({spec.plane, spec.role, *type});
  }
  return planes;
}

std::vector<TypedPlane> saved_planes_of(DType dtype, bool has_moments, MomentType moments,
                                        int moment_count) {
  std::vector<TypedPlane> planes =
      planes_of({dtype, has_moments, Precision::Same, moments, moment_count});
  std::erase_if(planes, [](const TypedPlane& typed) { return !spec_of(typed.plane).lasts(); });
  return planes;
}

std::uint64_t bytes_in(const std::vector<TypedPlane>& planes, std::uint64_t parameters) {
  std::uint64_t bytes = 0;
  for (const TypedPlane& typed : planes) bytes += typed.bytes_of(parameters);
  return bytes;
}

std::uint64_t update_traffic(DType dtype) {
  return bytes_in(planes_of({dtype})) + bytes_in(saved_planes_of(dtype, true, MomentType::Float32));
}

std::uint64_t traffic_saved(const PlaneArrays& planes, kernels::AdamPass pass) {
  std::uint64_t stored = 0;
  std::uint64_t parameters = 0;
  for (const PlaneSpec& spec : kPlanes) {
    if (!spec.is_moment) continue;
    stored += planes[spec.plane].region.bytes;
    parameters = std::max(parameters, planes[spec.plane].size());
  }
  if (planes.moment_type() == MomentType::Float32) return 0;
  return (2 * sizeof(float) * parameters - stored) * (pass == kernels::AdamPass::Weights ? 1 : 2);
}

std::uint32_t rounding_seed(const TensorSpec& tensor, std::uint64_t step, std::uint64_t element) {
  const std::string& name = tensor.stored_name();
  return static_cast<std::uint32_t>(XXH64(name.data(), name.size(), step) +
                                    (tensor.stored_offset() + element) * kernels::kSeedStride);
}

}  // namespace overspill::detail
