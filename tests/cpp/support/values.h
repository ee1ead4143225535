#pragma once

// Inputs for kernels.

#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "overspill/dtype.h"

namespace overspill::test {

using Bytes = std::vector<std::byte>;

inline constexpr std::array kDTypes{DType::Float32, DType::BFloat16};

inline std::vector<float> random_values(std::size_t count, unsigned seed,
                                        DType dtype = DType::Float32) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) {
    value = std::uniform_real_distribution<float>(-2, 2)(random);
    if (dtype == DType::BFloat16) value = static_cast<float>(BFloat16::from(value));
  }
  return values;
}

inline Bytes stored_as(DType dtype, const std::vector<float>& values) {
  Bytes bytes(values.size() * size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const BFloat16 half = BFloat16::from(values[i]);
    const void* from = dtype == DType::Float32 ? static_cast<const void*>(&values[i]) : &half;
    std::memcpy(&bytes[i * size_of(dtype)], from, size_of(dtype));
  }
  return bytes;
}

/// Of every magnitude from the least denormal up, with both zeros.
inline std::vector<float> awkward_values(std::size_t count, unsigned seed,
                                         DType dtype = DType::Float32) {
  std::mt19937 random(seed);
  std::vector<float> values = random_values(count, seed);
  for (float& value : values) {
    if (random() % 2 == 0) value = std::ldexp(value, -static_cast<int>(random() % 160));
    if (dtype == DType::BFloat16) value = static_cast<float>(BFloat16::from(value));
  }
  return values;
}

}  // namespace overspill::test
