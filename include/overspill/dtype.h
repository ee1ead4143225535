#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace overspill {

/// `Bytes` is for frozen tensors of any other type, which the engine moves and never computes with.
enum class DType : std::uint8_t { Float32, BFloat16, Bytes };

/// How AdamW's two moments are stored. The arithmetic is in fp32 with each of them.
enum class MomentType : std::uint8_t { Float32, BFloat16, Int8 };

/// Zero for a value that is no dtype.
constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return 4;
    case DType::BFloat16:
      return 2;
    case DType::Bytes:
      return 1;
  }
  return 0;
}

constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return "fp32";
    case DType::BFloat16:
      return "bf16";
    case DType::Bytes:
      return "bytes";
  }
  return "unknown";
}

constexpr const char* name_of(MomentType type) {
  switch (type) {
    case MomentType::Float32:
      return "fp32";
    case MomentType::BFloat16:
      return "bf16";
    case MomentType::Int8:
      return "int8";
  }
  return "unknown";
}

/// A bf16 value, laid out as CUDA's and PyTorch's.
struct BFloat16 {
  std::uint16_t bits = 0;

  /// Rounds to nearest, ties to even.
  static constexpr BFloat16 from(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    if ((word & 0x7fffffffU) > 0x7f800000U) return {0x7fc0};
    return {static_cast<std::uint16_t>((word + 0x7fffU + ((word >> 16) & 1U)) >> 16)};
  }

  constexpr explicit operator float() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

template <typename T>
concept Element =
    std::is_same_v<T, float> || std::is_same_v<T, BFloat16> || std::is_same_v<T, std::byte>;

template <Element T>
inline constexpr DType dtype_of = std::is_same_v<T, float>      ? DType::Float32
                                  : std::is_same_v<T, BFloat16> ? DType::BFloat16
                                                                : DType::Bytes;

}  // namespace overspill
