#pragma once

// Each of these runs a kernel on the current `Gpu` and on the host, in every variant. It throws
// `Fault` if a bit differs.

#include <cstddef>
#include <vector>

namespace overspill::ptx {

/// The tensors of one call.
struct Shape {
  std::vector<std::size_t> lengths;
  std::size_t skew = 0;  ///< Elements by which each array misses a multiple of 16 bytes.
  bool every_variant = true;

  /// If so, an access of fewer than 16 bytes is a fault too.
  bool is_whole_vectors() const;
};

void compare_adamw(const Shape& shape);
void compare_accumulate(const Shape& shape);
void compare_sum_squares(const Shape& shape);

}  // namespace overspill::ptx
