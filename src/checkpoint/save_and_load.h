#pragma once

#include "overspill/checkpoint.h"
#include "src/files/block_ring.h"
#include "src/state/live_state.h"

namespace overspill::detail {

/// Wraps a failure that every rank has heard of, and that leaves the engine usable.
struct RecoverableError {
  std::exception_ptr error;
};

/// Runs this rank's part of one stage of a save or a load, and returns every rank's result. If a
/// part has thrown on any rank, all throw RecoverableError. A failure of the engine itself is
/// thrown as it is.
std::vector<std::string> on_every_rank(LiveState& state, const char* stage,
                                       const std::function<std::string()>& part);

void save_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                const Extras& extras, const Progress& progress);

CheckedLoad check_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                        LoadScope scope, const Progress& progress);

void load_state(LiveState& state, const FileIo& io, CheckedLoad& checked, const Progress& progress,
                const WarningHandler& warn);

}  // namespace overspill::detail
