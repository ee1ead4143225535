#pragma once

// What a checkpoint's files call the things in them, and in which order they stand.

#include <algorithm>
#include <string>

#include "src/state/live_state.h"

namespace overspill::detail {

inline constexpr const char* kSharedExtra = "shared_extra";
inline constexpr const char* kOwnExtra = "own_extra";

/// The name of a piece that holds a tensor's elements from `first` on.
inline std::string piece_name(Plane plane, std::uint64_t first, const std::string& tensor) {
  return std::string(spec_of(plane).name) + ":" + std::to_string(first) + ":" + tensor;
}

/// Wider elements come first, so that every piece is aligned. `moments` is by flat.
inline std::vector<FlatPlane> planes_in_file_order(const LiveState& state,
                                                   const std::vector<bool>& moments) {
  std::vector<FlatPlane> planes;
  for (std::size_t flat = 0; flat < moments.size(); ++flat) {
    const Flat& tensors = state.layout().flat(flat);
    for (const TypedPlane& plane :
         saved_planes_of(tensors.dtype, moments[flat], state.moments(), tensors.moment_count)) {
      planes.push_back({flat, plane});
    }
  }
  std::stable_sort(planes.begin(), planes.end(), [](const FlatPlane& a, const FlatPlane& b) {
    return a.plane.width() > b.plane.width();
  });
  return planes;
}

}  // namespace overspill::detail
