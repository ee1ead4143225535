#include "src/settings/names.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

namespace overspill::detail {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string folded(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::string result;
  for (const unsigned char letter : text.substr(0, text.find_last_not_of(" \t") + 1)) {
    result += static_cast<char>(std::tolower(letter));
  }
  return result;
}

std::string_view nearest_name(std::string_view typed, const std::vector<std::string_view>& names) {
  const std::string start = folded(typed.substr(0, 64));
  return *std::min_element(names.begin(), names.end(), [&](auto a, auto b) {
    return edit_distance(start, a) < edit_distance(start, b);
  });
}

}  // namespace overspill::detail
