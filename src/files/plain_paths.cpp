#include "src/files/plain_paths.h"

#include <algorithm>
#include <filesystem>

namespace overspill::detail {

bool is_plain_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

bool is_plain_path(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && std::all_of(path.begin(), path.end(), [](const auto& part) {
    return is_plain_file_name(part.native());
  });
}

}  // namespace overspill::detail
