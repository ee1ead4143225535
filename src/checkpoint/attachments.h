#pragma once

// The trainer's own files in a checkpoint's directory, whose checksums the manifest holds.

#include "src/files/block_ring.h"
#include "src/files/manifest.h"

namespace overspill::detail {

/// Makes the file durable, and returns its record for the manifest.
SavedFile attach(const std::filesystem::path& directory, const std::string& name, BlockRing& ring);

/// Throws CheckpointError unless the file is as it was attached.
void verify_attachment(const std::filesystem::path& directory, const SavedFile& record);

}  // namespace overspill::detail
