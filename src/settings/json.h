#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace overspill::detail {

using Json = nlohmann::json;

/// The limits of docs/settings.md.
inline constexpr std::size_t kLongestSettings = 1'000'000;
inline constexpr std::size_t kLongestIndex = 100'000'000;  ///< Headers and manifests too.
inline constexpr int kDeepestNesting = 32;

/// Takes UTF-8 or UTF-16, with or without a mark, and comments. Throws Error with a cause that
/// fits into a sentence.
Json parse_json(std::string_view text, std::size_t longest);

/// The same for a file of settings, which must hold an object. Its keys come back `folded`.
/// Throws ConfigError. `what` is such as "The machine file".
Json parse_object(std::string_view text, std::string_view what);

/// Throws Error with the cause.
std::string read_small_file(const std::filesystem::path& path, std::size_t longest);

/// A whole number below 2^62, or Error.
std::uint64_t count_in(const Json& value);

/// A finite number, or a string that holds one.
std::optional<double> number_in(const Json& value);

/// A string as it is, and anything else as JSON.
std::string text_of(const Json& value);

}  // namespace overspill::detail
