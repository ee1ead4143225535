#pragma once

#include <string>

#include "nvme/io_queue.h"

namespace overspill::nvme {

/// A request that is repeated through short and interrupted attempts.
struct Transfer {
  Direction direction = Direction::Read;
  int file = -1;
  std::uint64_t offset = 0;
  std::span<std::byte> buffer;
  std::size_t needed = 0;  ///< Less than the buffer where a file ends inside it.

  /// Called once, when the kernel has finished with the buffer. An empty cause means success.
  std::function<void(const std::string& cause)> done;
  int attempts = 0;
};

void carry_out(IoQueue& queue, const Transfer& transfer);

}  // namespace overspill::nvme
