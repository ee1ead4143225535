#pragma once

#include "overspill/machine.h"

namespace overspill::detail {

/// Checks for limits of containers and system settings that affect offload. Tests pass another
/// root.
std::vector<Check> check_system(const Config& config, const std::filesystem::path& root = "/");

}  // namespace overspill::detail
