#pragma once

#include <string>
#include <string_view>

namespace overspill::detail {

/// Converts JSON text to UTF-8, since Windows PowerShell saves files in UTF-16. Throws Error if
/// the text is not valid Unicode.
///
/// This is the only use of RapidJSON. nlohmann-json must be told the encoding, while RapidJSON
/// detects it, with or without a byte order mark.
std::string as_utf8(std::string_view text);

}  // namespace overspill::detail
