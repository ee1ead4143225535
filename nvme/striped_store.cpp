#include "nvme/striped_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <system_error>

#include "overspill/error.h"

namespace overspill::nvme {
namespace {

constexpr int kMostAttemptsWithoutProgress = 1000;

}  // namespace

struct StripedStore::Transfer {
  Direction direction = Direction::Read;
  Completion done;

  std::mutex mutex;
  std::uint64_t bytes_left = 0;
  std::exception_ptr error;

  void settle(std::uint64_t bytes, const std::exception_ptr& failure) {
    std::unique_lock lock(mutex);
    if (!error) error = failure;
    bytes_left -= bytes;
    if (bytes_left > 0) return;
    lock.unlock();
    done(error);
  }
};

struct StripedStore::Piece {
  std::shared_ptr<Transfer> transfer;
  const ScratchFile* file;
  std::uint64_t offset;
  std::span<std::byte> buffer;
  int attempts = 0;
};

StripedStore::StripedStore(std::span<const std::filesystem::path> directories, std::uint64_t bytes,
                           std::unique_ptr<IoQueue> queue, const WarningHandler& warn)
    : bytes_(bytes), owned_queue_(std::move(queue)), queue_(owned_queue_.get()) {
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

void StripedStore::transfer(Direction direction, std::uint64_t offset, std::span<std::byte> buffer,
                            Completion done) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.data());
  if (buffer.empty() || (address | offset | buffer.size()) % kAlignment != 0 || offset > bytes_ ||
      buffer.size() > bytes_ - offset) {
    throw IoError(fmt::format("A transfer of {} bytes at {} is unaligned or outside the {} stored.",
                              buffer.size(), offset, bytes_));
  }
  const auto whole = std::make_shared<Transfer>();
  whole->direction = direction;
  whole->done = std::move(done);
  whole->bytes_left = buffer.size();
  while (!buffer.empty()) {
    const std::uint64_t stripe = offset / kStripeBytes;
    const std::uint64_t within = offset % kStripeBytes;
    const std::size_t bytes = std::min<std::uint64_t>(buffer.size(), kStripeBytes - within);
    start({whole, &files_[stripe % drives()], stripe / drives() * kStripeBytes + within,
           buffer.first(bytes)});
    offset += bytes;
    buffer = buffer.subspan(bytes);
  }
}

void StripedStore::start(const Piece& piece) {
  queue_->submit({piece.transfer->direction, piece.file->descriptor(), piece.offset, piece.buffer,
                  [this, piece](std::int64_t result) { resume(piece, result); }});
}

void StripedStore::resume(Piece piece, std::int64_t result) {
  // The rest of a short transfer starts at a whole block, to stay aligned.
  const std::size_t moved =
      result > 0 ? static_cast<std::size_t>(result) / kAlignment * kAlignment : 0;
  piece.attempts = moved > 0 ? 0 : piece.attempts + 1;
  const bool may_go_on = result > 0 || result == -EINTR || result == -EAGAIN;
  if (!may_go_on || piece.attempts > kMostAttemptsWithoutProgress) {
    const std::string cause = result < 0
                                  ? std::generic_category().message(static_cast<int>(-result))
                                  : "the file is shorter than it was made";
    const IoError error(fmt::format(
        "Cannot {} the scratch file in '{}' at byte {}: {}. Check the drive and its free space.",
        piece.transfer->direction == Direction::Read ? "read" : "write",
        piece.file->directory().string(), piece.offset, cause));
    piece.transfer->settle(piece.buffer.size(), std::make_exception_ptr(error));
    return;
  }
  piece.offset += moved;
  piece.buffer = piece.buffer.subspan(moved);
  piece.transfer->settle(moved, nullptr);
  if (!piece.buffer.empty()) start(piece);
}

}  // namespace overspill::nvme
