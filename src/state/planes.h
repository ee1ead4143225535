#pragma once

// The table of planes. Byte counts, the memory map, the update, checkpoints and the forecast all
// read it, and none of them lists the planes again.

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/kernels.h"
#include "overspill/config.h"
#include "overspill/plan.h"
#include "src/state/array.h"

namespace overspill::detail {

/// What a plane is for. Within a unit, the planes of a role have one home, and a stage shards all
/// of them or none.
enum class Role : std::uint8_t { Weights, Gradients, Optimizer };

struct RoleSpec {
  Role role;
  const char* name;
  std::optional<Tier> Config::*home;  ///< The setting that fixes it.
  TierBytes Plan::*bytes;
  int first_sharding_stage;
};

inline constexpr std::array kRoles{
    RoleSpec{Role::Weights, "weights", &Config::weights, &Plan::weight_bytes, 3},
    RoleSpec{Role::Gradients, "gradients", &Config::gradients, &Plan::gradient_bytes, 2},
    RoleSpec{Role::Optimizer, "optimizer", &Config::optimizer, &Plan::optimizer_bytes, 1},
};

constexpr const RoleSpec& spec_of(Role role) {
  return kRoles.at(static_cast<std::size_t>(role));
}

template <typename T>
struct ByRole {
  std::array<T, kRoles.size()> values{};

  T& operator[](Role role) { return values.at(static_cast<std::size_t>(role)); }
  const T& operator[](Role role) const { return values.at(static_cast<std::size_t>(role)); }
  bool operator==(const ByRole&) const = default;
};

/// Which roles every rank holds whole.
ByRole<bool> replicated_at(int stage, int ranks);

enum class Plane : std::uint8_t {
  Weight,
  Gradient,
  Remainder,
  ExpAvg,
  ExpAvgSq,
  MomentCodes,
  MomentScales
};

static_assert(Layout::kTensorAlignment % kernels::kMomentBlock == 0,
              "A block of moments must lie within one tensor, one shard and one tile.");

/// An array for each plane. That of a plane which a flat lacks is empty.
struct PlaneArrays {
  Array weight;
  Array gradient;
  Array remainder;
  Array exp_avg;
  Array exp_avg_sq;
  Array moment_codes;
  Array moment_scales;

  MomentType moment_type() const;

  Array& operator[](Plane plane);
  const Array& operator[](Plane plane) const;
};

/// What decides the planes of a flat, and their element types.
struct FlatKind {
  DType dtype = DType::Float32;
  bool trainable = true;
  Precision gradients = Precision::Same;
  MomentType moments = MomentType::Float32;
  int moment_count = 2;
};

DType widened(DType dtype, Precision precision);

/// The low half of the fp32 master, for weights that are only its high half.
std::optional<ElementType> remainder_type(const FlatKind& flat);

/// The element type of each of the two moments, or none if they are int8.
std::optional<ElementType> float_moment_type(const FlatKind& flat);

inline std::optional<ElementType> second_moment_type(const FlatKind& flat) {
  return flat.moment_count < 2 ? std::nullopt : float_moment_type(flat);
}

template <ElementType Type>
std::optional<ElementType> with_int8_moments(const FlatKind& flat) {
  return flat.moments == MomentType::Int8 ? std::optional(Type) : std::nullopt;
}

struct PlaneSpec {
  Plane plane;
  const char* name;  ///< In checkpoints.
  Role role;
  std::optional<ElementType> (*type)(const FlatKind&);  ///< None if such a flat lacks the plane.
  Array PlaneArrays::*array;
  bool is_moment = false;
  Tier slowest = Tier::Nvme;  ///< It stays there when the rest of its role lives further away.

  constexpr Tier home(Tier of_role) const { return std::min(of_role, slowest); }

  /// Whether the plane outlasts a step. A gradient does not: an update only reads it, and a
  /// checkpoint leaves it out.
  constexpr bool lasts() const { return role != Role::Gradients; }

  /// Whether an optimizer with that many moments needs the plane.
  constexpr bool used_with(int moments) const {
    return !is_moment || moments >= (plane == Plane::ExpAvg ? 1 : 2);
  }

  constexpr bool read_by(kernels::AdamPass pass) const {
    return pass != kernels::AdamPass::Moments || is_moment || !lasts();
  }
  constexpr bool written_by(kernels::AdamPass pass) const {
    return lasts() && pass != (is_moment ? kernels::AdamPass::Weights : kernels::AdamPass::Moments);
  }
};

/// In the order of `Plane`, which is also their order in memory and in checkpoints.
inline constexpr std::array kPlanes{
    PlaneSpec{Plane::Weight, "weight", Role::Weights,
              [](const FlatKind& flat) { return std::optional(element_type(flat.dtype)); },
              &PlaneArrays::weight},
    PlaneSpec{Plane::Gradient, "gradient", Role::Gradients,
              [](const FlatKind& flat) {
                return std::optional(element_type(widened(flat.dtype, flat.gradients)));
              },
              &PlaneArrays::gradient},
    PlaneSpec{Plane::Remainder, "remainder", Role::Optimizer, remainder_type,
              &PlaneArrays::remainder},
    PlaneSpec{Plane::ExpAvg, "exp_avg", Role::Optimizer, float_moment_type, &PlaneArrays::exp_avg,
              true},
    PlaneSpec{Plane::ExpAvgSq, "exp_avg_sq", Role::Optimizer, second_moment_type,
              &PlaneArrays::exp_avg_sq, true},
    PlaneSpec{Plane::MomentCodes, "moment_codes", Role::Optimizer,
              with_int8_moments<ElementType::UInt16>, &PlaneArrays::moment_codes, true},
    // A tile's scales are too few for direct I/O.
    PlaneSpec{Plane::MomentScales, "moment_scales", Role::Optimizer,
              with_int8_moments<ElementType::BlockScale>, &PlaneArrays::moment_scales, true,
              Tier::Host},
};

constexpr const PlaneSpec& spec_of(Plane plane) {
  return kPlanes.at(static_cast<std::size_t>(plane));
}

/// A row of the table, for one kind of flat.
struct TypedPlane {
  Plane plane;
  Role role;
  ElementType type;

  std::size_t width() const { return spec_of(type).width; }
  std::uint64_t bytes_of(std::uint64_t elements) const { return spec_of(type).bytes(elements); }
};

/// A frozen flat has only its weights.
std::vector<TypedPlane> planes_of(const FlatKind& flat);

/// Those that a checkpoint holds. Until its first update, a tensor has only its weights there.
std::vector<TypedPlane> saved_planes_of(DType dtype, bool has_moments, MomentType moments,
                                        int moment_count = 2);

std::uint64_t bytes_in(const std::vector<TypedPlane>& planes, std::uint64_t parameters = 1);

/// What an update with fp32 moments reads and writes for one parameter.
std::uint64_t update_traffic(DType dtype);

/// How many more bytes this pass would read and write if the moments were in fp32.
std::uint64_t traffic_saved(const PlaneArrays& planes, kernels::AdamPass pass);

/// For `AdamSegment::seed`, at that element of a tensor in its update number `step`.
std::uint32_t rounding_seed(const TensorSpec& tensor, std::uint64_t step, std::uint64_t element);

}  // namespace overspill::detail
