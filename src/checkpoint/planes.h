#pragma once

// What a checkpoint's files call the things in them.

#include <array>
#include <string>

#include "src/plan/memory_map.h"

namespace overspill::detail {

inline constexpr const char* kSharedExtra = "shared_extra";
inline constexpr const char* kOwnExtra = "own_extra";

enum class Plane : std::uint8_t { Weight, Remainder, ExpAvg, ExpAvgSq };

inline constexpr std::array kSavedPlanes{Plane::Weight, Plane::Remainder, Plane::ExpAvg,
                                         Plane::ExpAvgSq};

inline const char* plane_name(Plane plane) {
  return std::array{"weight", "remainder", "exp_avg", "exp_avg_sq"}.at(
      static_cast<std::size_t>(plane));
}

inline bool has_plane(Plane plane, DType weights, bool has_moments) {
  return plane == Plane::Weight ||
         (has_moments && (plane != Plane::Remainder || weights == DType::BFloat16));
}

inline std::size_t plane_width(Plane plane, DType weights) {
  return plane == Plane::Weight || plane == Plane::Remainder ? size_of(weights) : sizeof(float);
}

/// As safetensors spells it.
inline const char* plane_dtype(Plane plane, DType weights) {
  if (plane == Plane::Remainder) return "I16";
  return plane_width(plane, weights) == sizeof(float) ? "F32" : "BF16";
}

/// Of the elements of a tensor from `first` on.
inline std::string piece_name(Plane plane, std::uint64_t first, const std::string& tensor) {
  return std::string(plane_name(plane)) + ":" + std::to_string(first) + ":" + tensor;
}

/// One plane of one flat.
struct Stretch {
  std::size_t flat = 0;
  Plane plane = Plane::Weight;

  const Array& shard(const MemoryMap& map) const {
    constexpr std::array kArrays{&Cells::weight_shard, &Cells::remainder, &Cells::exp_avg,
                                 &Cells::exp_avg_sq};
    return map.cells[flat].*kArrays.at(static_cast<std::size_t>(plane));
  }
};

/// In the order of the files: wider elements first, so that every tensor is aligned.
inline std::vector<Stretch> stretches_of(const Layout& layout, const std::vector<bool>& moments) {
  std::vector<Stretch> stretches;
  for (const std::size_t width : {4, 2}) {
    for (std::size_t flat = 0; flat < moments.size(); ++flat) {
      const DType dtype = layout.flat(flat).dtype;
      for (const Plane plane : kSavedPlanes) {
        if (has_plane(plane, dtype, moments[flat]) && plane_width(plane, dtype) == width) {
          stretches.push_back({flat, plane});
        }
      }
    }
  }
  return stretches;
}

}  // namespace overspill::detail
