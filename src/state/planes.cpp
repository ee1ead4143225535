#include "src/state/planes.h"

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

DType widened(DType dtype, Precision precision) {
  return precision == Precision::Float32 ? DType::Float32 : dtype;
}

std::optional<ElementType> remainder_type(const FlatKind& flat) {
  switch (flat.dtype) {
    case DType::Float32:
      break;
    case DType::BFloat16:
      return ElementType::Int16;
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

std::vector<TypedPlane> saved_planes_of(DType dtype, bool has_moments) {
  std::vector<TypedPlane> planes = planes_of({dtype, has_moments});
  std::erase_if(planes, [](const TypedPlane& typed) { return !spec_of(typed.plane).lasts(); });
  return planes;
}

std::uint64_t bytes_in(const std::vector<TypedPlane>& planes) {
  std::uint64_t bytes = 0;
  for (const TypedPlane& typed : planes) bytes += typed.width();
  return bytes;
}

std::uint64_t update_traffic(DType dtype) {
  return bytes_in(planes_of({dtype})) + bytes_in(saved_planes_of(dtype, true));
}

}  // namespace overspill::detail
