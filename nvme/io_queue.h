#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "overspill/config.h"

namespace overspill::nvme {

/// Addresses, offsets and lengths of direct I/O are multiples of this.
inline constexpr std::size_t kAlignment = 4096;

/// `Sync` makes the writes to a file that have ended, or a directory's entries, durable.
enum class Direction : std::uint8_t { Read, Write, Sync };

struct IoRequest {
  Direction direction = Direction::Read;
  int file = -1;
  std::uint64_t offset = 0;
  std::span<std::byte> buffer;

  /// Called once, on a thread of the queue, with the bytes moved or a negated errno. It may submit.
  std::function<void(std::int64_t)> done;
};

/// Runs each request once, in any order. The destructor waits for those that it has accepted.
class IoQueue {
 public:
  virtual ~IoQueue() = default;
  virtual void submit(IoRequest request) = 0;
  virtual const char* name() const = 0;
};

/// Throws IoError where io_uring is denied. Requests inside the first GiB of `buffers` use
/// registered memory, if the locked-memory limit allows.
std::unique_ptr<IoQueue> make_uring_queue(unsigned depth, std::span<std::byte> buffers,
                                          const WarningHandler& warn = {});

std::unique_ptr<IoQueue> make_thread_queue(unsigned depth);

/// `Auto` falls back to threads with one warning. A named back end never falls back.
std::unique_ptr<IoQueue> make_io_queue(IoBackend backend, unsigned depth,
                                       std::span<std::byte> buffers, const WarningHandler& warn);

}  // namespace overspill::nvme
