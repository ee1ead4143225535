#include "overspill/size.h"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <cmath>

#include "overspill/error.h"

namespace overspill {

std::uint64_t parse_size(std::string_view text) {
  const auto refuse = [&] {
    return ConfigError(fmt::format(
        "'{}' is not a size. Write a byte count, or such as 80GB, 60GiB or 1.5t.", text));
  };
  const std::string_view trimmed =
      text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
  double number = 0;
  const char* end = trimmed.data() + trimmed.size();
  const auto [rest, error] = std::from_chars(trimmed.data(), end, number);
  if (error != std::errc{} || !(number >= 0)) throw refuse();

  std::string unit;
  for (const unsigned char letter : std::string_view(rest, end)) {
    if (std::isspace(letter) == 0) unit += static_cast<char>(std::tolower(letter));
  }
  if (unit.ends_with('b')) unit.pop_back();
  if (!unit.empty()) {
    const std::size_t power = std::string_view("kmgtp").find(unit[0]);
    const bool binary = unit.substr(1) == "i";
    if (power == std::string_view::npos || (unit.size() > 1 && !binary)) throw refuse();
    number *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
  }
  if (number >= 0x1p63) throw refuse();
  return static_cast<std::uint64_t>(std::llround(number));
}

}  // namespace overspill
