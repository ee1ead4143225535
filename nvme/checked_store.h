#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "nvme/striped_store.h"

namespace overspill::nvme {

/// A striped store that checks every block that it reads against what was last written there.
///
/// Note [Checked scratch space]
/// Drives flip bits, lose writes and misplace blocks without reporting it. A checksum stored beside
/// its block would be lost or misplaced with that block, so the sums are kept in RAM, by address.
/// A read ends only after its check, so nothing can compute with a bad block or save it.
class CheckedStore {
 public:
  /// The RAM that the checksums of that many stored bytes take.
  static constexpr std::uint64_t table_bytes(std::uint64_t stored) {
    return stored / kAlignment * sizeof(std::uint32_t);
  }

  /// `table` holds the sums. It must start as zeros, and outlive the store.
  CheckedStore(std::span<const std::filesystem::path> directories, std::uint64_t bytes,
               std::span<std::byte> table, std::unique_ptr<IoQueue> queue,
               const WarningHandler& warn);

  /// As `StripedStore::transfer`. A range that is being written must be in no other transfer.
  void transfer(Direction direction, std::uint64_t offset, std::span<std::byte> buffer,
                StripedStore::Completion done);

  std::size_t drives() const { return store_.drives(); }
  const char* backend() const { return store_.backend(); }

  /// The CPU time that the checksums have taken.
  double seconds() const { return static_cast<double>(nanoseconds_) * 1e-9; }

 private:
  std::span<std::uint32_t> sums_at(std::uint64_t offset, std::size_t bytes) const;
  void record(std::uint64_t offset, std::span<const std::byte> buffer);
  std::exception_ptr check(std::uint64_t offset, std::span<const std::byte> buffer) const;
  void hand_to_a_checker(std::function<void()> work);
  void serve(const std::stop_token& stop);

  std::span<std::uint32_t> sums_;
  std::atomic<std::int64_t> nanoseconds_ = 0;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::function<void()>> waiting_;

  // One for each drive, since a core sums about as fast as a drive reads.
  std::vector<std::jthread> checkers_;
  StripedStore store_;  // Last, so that it drains while the checkers still run.
};

}  // namespace overspill::nvme
