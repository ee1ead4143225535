#pragma once

#include <cstdint>

namespace overspill::nvme {

/// Returns false if the file system has no direct I/O. Transfers then go through the page cache.
bool enable_direct_io(int file);

/// Takes the space now, where the file system can. Returns an errno.
int reserve_space(int file, std::uint64_t bytes);

}  // namespace overspill::nvme
