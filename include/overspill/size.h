#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace overspill {

/// Reads "80GB", "60 GiB", "1.5t" or "1e9". Units without an "i" are powers of 1000.
std::uint64_t parse_size(std::string_view text);

/// Writes a byte count for people, such as "1.51 GB".
inline std::string format_size(std::uint64_t bytes) {
  constexpr std::array units{"B", "kB", "MB", "GB", "TB", "PB", "EB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  std::array<char, 32> text{};
  const int length = std::snprintf(text.data(), text.size(), "%.3g %s", value, units.at(unit));
  return {text.data(), static_cast<std::size_t>(length)};
}

}  // namespace overspill
