#pragma once

#include "overspill/checkpoint.h"
#include "src/engine/session.h"

namespace overspill::detail {

/// Runs this rank's part of a stage, and returns what each rank's returned. If any has failed,
/// all throw Setback. A failure of the engine itself is thrown as it is.
std::vector<std::string> together(Machinery& machinery, const char* stage,
                                  const std::function<std::string()>& part);

void save_state(Machinery& machinery, const std::filesystem::path& directory, const Extras& extras,
                const Progress& progress);

Extras load_state(Machinery& machinery, const std::filesystem::path& directory,
                  const Progress& progress);

}  // namespace overspill::detail
