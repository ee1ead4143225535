#pragma once

#include <span>

namespace mlp {

/// One side of a matrix product, in the device's memory. It is stored row by row.
struct Factor {
  std::span<const float> values;
  int rows;
  int columns;
  bool is_transposed = false;  ///< The stored rows are then its columns.

  Factor transposed() const { return {values, columns, rows, !is_transposed}; }
  int stride() const { return is_transposed ? rows : columns; }
};

}  // namespace mlp
