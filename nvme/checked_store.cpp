#include "nvme/checked_store.h"

#include <fmt/core.h>
#include <xxhash.h>
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same checksums, with the widest vectors that the CPU has.
#endif

#include <array>
#include <ctime>
#include <utility>

#include "nvme/wake_promptly.h"
#include "overspill/error.h"

namespace overspill::nvme {
namespace {

/// Zero for a block of zeros, which is what a new file holds.
std::uint32_t sum_of(const std::byte* block) {
  static const XXH64_hash_t kOfZeros =
      XXH3_64bits(std::array<char, kAlignment>{}.data(), kAlignment);
  return static_cast<std::uint32_t>(XXH3_64bits(block, kAlignment) ^ kOfZeros);
}

std::int64_t thread_nanoseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

CheckedStore::CheckedStore(std::span<const std::filesystem::path> directories, std::uint64_t bytes,
                           std::span<std::byte> table, std::unique_ptr<IoQueue> queue,
                           const WarningHandler& warn)
    : sums_(reinterpret_cast<std::uint32_t*>(table.data()), table.size() / sizeof(std::uint32_t)),
      store_(directories, bytes, std::move(queue), warn) {
  if (table.size() < table_bytes(bytes)) throw Error("Internal error: no room for the checksums.");
  while (checkers_.size() < drives()) {
    checkers_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
}

void CheckedStore::transfer(Direction direction, std::uint64_t offset, std::span<std::byte> buffer,
                            StripedStore::Completion done) {
  if (direction == Direction::Read) {
    return store_.transfer(direction, offset, buffer,
                           [=, this, done = std::move(done)](std::exception_ptr failure) {
                             if (failure) return done(std::move(failure));
                             hand_to_a_checker([=, this] { done(check(offset, buffer)); });
                           });
  }
  // A write in flight. The drive and a checksum thread read the buffer at the same time, and the
  // one that finishes last calls back.
  struct Write {
    StripedStore::Completion done;
    std::exception_ptr failure;
    std::atomic<int> readers = 2;

    void leave() {
      if (--readers == 0) done(std::exchange(failure, nullptr));
    }
  };
  const auto write = std::make_shared<Write>();
  write->done = std::move(done);
  store_.transfer(direction, offset, buffer, [write](std::exception_ptr failure) {
    write->failure = std::move(failure);
    write->leave();
  });
  hand_to_a_checker([=, this] {
    record(offset, buffer);
    write->leave();
  });
}

std::span<std::uint32_t> CheckedStore::sums_at(std::uint64_t offset, std::size_t bytes) const {
  return sums_.subspan(offset / kAlignment, bytes / kAlignment);
}

void CheckedStore::record(std::uint64_t offset, std::span<const std::byte> buffer) {
  const std::span<std::uint32_t> sums = sums_at(offset, buffer.size());
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = sum_of(&buffer[i * kAlignment]);
}

std::exception_ptr CheckedStore::check(std::uint64_t offset,
                                       std::span<const std::byte> buffer) const {
  const std::span<std::uint32_t> sums = sums_at(offset, buffer.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] == sum_of(&buffer[i * kAlignment])) continue;
    const auto [file, at] = store_.locate(offset + i * kAlignment);
    return std::make_exception_ptr(IoError(fmt::format(
        "The drive of '{}' returned other data than was written, at byte {} of the scratch file. "
        "None of it was used or saved. Check that drive and the RAM, or take it out of nvme_dirs, "
        "and resume from the last checkpoint.",
        file.directory().string(), at)));
  }
  return nullptr;
}

void CheckedStore::hand_to_a_checker(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(work));
  wake_.notify_one();
}

void CheckedStore::serve(const std::stop_token& stop) {
  wake_promptly();
  std::int64_t counted = thread_nanoseconds();
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
    const std::function<void()> work = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    work();
    const std::int64_t now = thread_nanoseconds();
    nanoseconds_ += now - std::exchange(counted, now);
    lock.lock();
  }
}

}  // namespace overspill::nvme
