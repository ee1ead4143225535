#pragma once

// Matches the names that users type with the names of settings.

#include <string>
#include <string_view>
#include <vector>

namespace overspill::detail {

/// Returns the text in lower case, without the spaces around it.
std::string folded(std::string_view text);

/// Returns the name with the least edit distance from `typed`, for a "Did you mean" message.
std::string_view nearest_name(std::string_view typed, const std::vector<std::string_view>& names);

}  // namespace overspill::detail
