#pragma once

// Keeps a name that was read from a file, such as "../secret", from leading out of its directory.

#include <string>
#include <string_view>

namespace overspill::detail {

/// Whether the name stays inside the directory that it is joined to.
bool is_plain_file_name(std::string_view name);

/// The same for a name that may have slashes.
bool is_plain_path(const std::string& name);

}  // namespace overspill::detail
