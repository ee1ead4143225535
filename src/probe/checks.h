#pragma once

#include "overspill/machine.h"

namespace overspill::detail {

/// Looks at what containers and system settings take away. Tests pass another root.
std::vector<Check> check_system(const Config& config, const std::filesystem::path& root = "/");

}  // namespace overspill::detail
