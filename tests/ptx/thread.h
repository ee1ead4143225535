#pragma once

// What translated kernels call.

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

namespace overspill::ptx {

// PTX's names for its types.
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f32 = float;
using f64 = double;

enum class Use : u8 { Load, Store };

class Gpu;

/// What a kernel returns in place of a barrier's number.
inline constexpr int kFinished = -1;

struct Thread {
  Gpu* gpu;
  u64 index, block_x, block_y, grid_x;
  u64 mutant;       ///< See mutate.py.
  int barrier = 0;  ///< The one at which it waits, counted from 1.

  // The address spaces. Each checks the access, and returns where its bytes are.
  std::byte* param(Use use, u64 address, std::size_t bytes) const;
  std::byte* global(Use use, u64 address, std::size_t bytes) const;
  std::byte* shared(Use use, u64 address, std::size_t bytes) const;
};

struct Kernel {
  const char* name;
  int (*run)(Thread& thread, u64* registers);
  std::size_t registers, argument_bytes, shared_bytes, most_threads;
};

struct Translation {
  const char* name;
  std::initializer_list<Kernel> kernels;
  std::initializer_list<const char*> unknown;
};

bool add_module(const Translation& translation);

[[noreturn]] void unknown(const char* instruction);

/// Reads a register as a type.
template <typename T>
T as(u64 word) {
  if constexpr (std::is_same_v<T, f32>) return std::bit_cast<f32>(static_cast<u32>(word));
  if constexpr (std::is_same_v<T, f64>) return std::bit_cast<f64>(word);
  return static_cast<T>(word);
}

/// What a register holds for a value. Signed ones are extended, as a load extends them.
template <typename T>
u64 bits(T value) {
  if constexpr (std::is_same_v<T, f32>) return std::bit_cast<u32>(value);
  if constexpr (std::is_same_v<T, f64>) return std::bit_cast<u64>(value);
  return static_cast<u64>(value);
}

template <typename T>
u64 read(const std::byte* vector, std::size_t element) {
  T value;
  std::memcpy(&value, vector + element * sizeof value, sizeof value);
  return bits(value);
}

template <typename T>
void write(std::byte* vector, std::size_t element, u64 word) {
  const T value = as<T>(word);
  std::memcpy(vector + element * sizeof value, &value, sizeof value);
}

/// A GPU's arithmetic gives only one NaN, where a CPU's passes on those of its sources.
inline f32 rounded(f32 value) {
  return std::isnan(value) ? as<f32>(0x7fffffff) : value;
}

inline u32 saturated(f32 value) {
  if (value >= 0x1p32F) return ~u32{0};
  return value > 0 ? static_cast<u32>(value) : 0;
}

// A shift by the width or more moves every bit out.

inline u64 shift_left(u64 value, u32 count) {
  return count < 64 ? value << count : 0;
}

template <typename T>
u64 shift_right(T value, u32 count) {
  if constexpr (std::is_signed_v<T>) return static_cast<s64>(value) >> (count < 64 ? count : 63);
  return count < 64 ? static_cast<u64>(value) >> count : 0;
}

/// Each four bits of `choice` pick one of the eight bytes. The highest asks for its sign instead.
inline u32 permute(u32 low, u32 high, u32 choice) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const auto byte = static_cast<u8>(bytes >> 8 * (choice & 7));
    result |= u32{(choice & 8) == 0 ? byte : static_cast<u8>(byte < 128 ? 0 : 255)} << 8 * i;
  }
  return result;
}

}  // namespace overspill::ptx
