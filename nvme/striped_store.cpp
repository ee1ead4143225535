#include "nvme/striped_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "nvme/transfer.h"
#include "overspill/error.h"

namespace overspill::nvme {
namespace {

/// Calls back once, when the last stripe of a transfer has ended.
struct Stripes {
  StripedStore::Completion done;

  std::mutex mutex;
  std::uint64_t bytes_left = 0;
  std::exception_ptr error;

  void settle(std::uint64_t bytes, const std::exception_ptr& failure) {
    std::unique_lock lock(mutex);
    if (!error) error = failure;
    bytes_left -= bytes;
    if (bytes_left > 0) return;
    lock.unlock();
    done(std::exchange(error, nullptr));
  }
};

std::exception_ptr fault(Direction direction, const ScratchFile& file, std::uint64_t offset,
                         const std::string& cause) {
  if (cause.empty()) return nullptr;
  return std::make_exception_ptr(IoError(fmt::format(
      "Cannot {} the scratch file in '{}' at byte {}: {}. Check the drive and its free space.",
      direction == Direction::Read ? "read" : "write", file.directory().string(), offset, cause)));
}

}  // namespace

StripedStore::StripedStore(std::span<const std::filesystem::path> directories, std::uint64_t bytes,
                           std::unique_ptr<IoQueue> queue, const WarningHandler& warn)
    : bytes_(bytes), queue_(std::move(queue)) {
  const std::uint64_t row = kStripeBytes * directories.size();
  std::string buffered;
  for (const auto& directory : directories) {
    const std::uint64_t before = std::min(bytes % row, kStripeBytes * files_.size());
    const std::uint64_t last_stripe = std::min(kStripeBytes, bytes % row - before);
    if (!files_.emplace_back(directory, bytes / row * kStripeBytes + last_stripe).direct()) {
      buffered += fmt::format("{}'{}'", buffered.empty() ? "" : ", ", directory.string());
    }
  }
  if (!buffered.empty()) {
    warn(fmt::format(
        "There is no direct I/O in {}, so the state goes through the page cache, which is slower. "
        "ext4 and XFS have it.",
        buffered));
  }
}

std::pair<const ScratchFile&, std::uint64_t> StripedStore::locate(std::uint64_t offset) const {
  const std::uint64_t stripe = offset / kStripeBytes;
  return {files_[stripe % drives()], stripe / drives() * kStripeBytes + offset % kStripeBytes};
}

void StripedStore::transfer(Direction direction, std::uint64_t offset, std::span<std::byte> buffer,
                            Completion done) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.data());
  if (buffer.empty() || (address | offset | buffer.size()) % kAlignment != 0 || offset > bytes_ ||
      buffer.size() > bytes_ - offset) {
    throw IoError(fmt::format("A transfer of {} bytes at {} is unaligned or outside the {} stored.",
                              buffer.size(), offset, bytes_));
  }
  const auto whole = std::make_shared<Stripes>();
  whole->done = std::move(done);
  whole->bytes_left = buffer.size();
  while (!buffer.empty()) {
    const std::size_t bytes =
        std::min<std::uint64_t>(buffer.size(), kStripeBytes - offset % kStripeBytes);
    const auto place = locate(offset);
    const ScratchFile& file = place.first;
    const std::uint64_t at = place.second;
    carry_out(*queue_, {direction, file.descriptor(), at, buffer.first(bytes), bytes,
                        [=, &file](const std::string& cause) {
                          whole->settle(bytes, fault(direction, file, at, cause));
                        }});
    offset += bytes;
    buffer = buffer.subspan(bytes);
  }
}

}  // namespace overspill::nvme
