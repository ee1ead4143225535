#pragma once

#include <deque>
#include <exception>
#include <filesystem>

#include "nvme/io_queue.h"
#include "nvme/scratch_file.h"

namespace overspill::nvme {

/// One range of bytes, striped over a scratch file in each directory.
class StripedStore {
 public:
  /// Also the size of one request.
  static constexpr std::uint64_t kStripeBytes = std::uint64_t{1} << 20;
  static constexpr unsigned kDepthPerDrive = 32;

  using Completion = std::function<void(std::exception_ptr)>;

  StripedStore(std::span<const std::filesystem::path> directories, std::uint64_t bytes,
               std::unique_ptr<IoQueue> queue, const WarningHandler& warn);

  /// Moves all of `buffer`, or reports an IoError. Either way `done` is called only when the
  /// kernel has finished with the buffer. Transfers are not ordered among themselves.
  void transfer(Direction direction, std::uint64_t offset, std::span<std::byte> buffer,
                Completion done);

  /// The file that holds a byte, and its offset there.
  std::pair<const ScratchFile&, std::uint64_t> locate(std::uint64_t offset) const;

  std::size_t drives() const { return files_.size(); }
  const char* backend() const { return queue_->name(); }

 private:
  std::uint64_t bytes_;
  std::deque<ScratchFile> files_;
  std::unique_ptr<IoQueue> queue_;  // Last, so that it drains while the files are open.
};

}  // namespace overspill::nvme
