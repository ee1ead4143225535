#include "nvme/io_queue.h"

#include <fmt/core.h>

#include "overspill/error.h"

namespace overspill::nvme {

std::unique_ptr<IoQueue> make_io_queue(IoBackend backend, unsigned depth,
                                       std::span<std::byte> buffers, const WarningHandler& warn) {
  if (backend == IoBackend::Threads) return make_thread_queue(depth);
  try {
    return make_uring_queue(depth, buffers, warn);
  } catch (const IoError& error) {
    if (backend == IoBackend::IoUring) {
      throw ConfigError(fmt::format("{} Allow it, or set io=threads.", error.what()));
    }
    warn(fmt::format("{} Using threads for disk I/O.", error.what()));
    return make_thread_queue(depth);
  }
}

}  // namespace overspill::nvme
