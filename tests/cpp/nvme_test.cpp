#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstring>
#include <future>
#include <set>

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

using nvme::Direction;
using nvme::IoRequest;
using nvme::kAlignment;
using nvme::StripedStore;

constexpr std::size_t kBytes = 3 * StripedStore::kStripeBytes + 5 * kAlignment;

void ignore(const std::string&) {}

class Queue : public testing::TestWithParam<IoBackend> {
 protected:
  void SetUp() override {
    try {
      nvme::make_io_queue(GetParam(), 1, {}, ignore);
    } catch (const ConfigError& error) {
      GTEST_SKIP() << error.what();
    }
    for (std::size_t i = 0; i < kBytes; ++i) source_[i] = static_cast<std::byte>(i * 7 + i / 4093);
  }

  /// Only `source_` is registered, so both kinds of request are used.
  std::unique_ptr<nvme::IoQueue> make_queue() {
    return nvme::make_io_queue(GetParam(), 4, source_, ignore);
  }

  std::unique_ptr<StripedStore> make_store(const Fault& fault, std::uint64_t bytes = kBytes) {
    const std::array directories{scratch_.path(), scratch_.path(), scratch_.path()};
    return std::make_unique<StripedStore>(directories, bytes, with_fault(fault)(make_queue()),
                                          ignore);
  }

  static void transfer(StripedStore& store, Direction direction, std::uint64_t offset,
                       std::span<std::byte> buffer) {
    const auto done = std::make_shared<std::promise<std::string>>();
    store.transfer(direction, offset, buffer, [done](const std::exception_ptr& failure) {
      try {
        if (failure) std::rethrow_exception(failure);
        done->set_value("");
      } catch (const IoError& error) {
        done->set_value(error.what());
      }
    });
    if (const std::string error = done->get_future().get(); !error.empty()) throw IoError(error);
  }

  void expect_round_trip(StripedStore& store, std::uint64_t offset = 0) {
    transfer(store, Direction::Write, offset, source_);
    transfer(store, Direction::Read, offset, target_.first(kAlignment));
    transfer(store, Direction::Read, offset + kAlignment, target_.subspan(kAlignment));
    EXPECT_EQ(std::memcmp(source_.data(), target_.data(), kBytes), 0);
  }

  Scratch scratch_;
  offload::HostPool pool_{2 * kBytes};
  std::span<std::byte> source_ = pool_.memory().first(kBytes);
  std::span<std::byte> target_ = pool_.memory().last(kBytes);
};

TEST_P(Queue, RunsMoreRequestsThanItsDepthAndDrainsWhenDestroyed) {
  const nvme::ScratchFile file(scratch_.path(), kBytes);
  std::atomic<std::int64_t> moved = 0;
  for (const auto& [direction, buffer] :
       {std::pair(Direction::Write, source_), {Direction::Read, target_}}) {
    const auto queue = make_queue();
    for (std::size_t at = 0; at < 200 * kAlignment; at += kAlignment) {
      queue->submit({direction, file.descriptor(), at, buffer.subspan(at, kAlignment),
                     [&](std::int64_t result) { moved += result; }});
    }
  }
  EXPECT_EQ(moved, 400 * kAlignment);
  EXPECT_EQ(std::memcmp(source_.data(), target_.data(), 200 * kAlignment), 0);
}

TEST_P(Queue, ReportsErrorsAndTheEndOfTheFile) {
  const nvme::ScratchFile file(scratch_.path(), kAlignment);
  std::array<std::int64_t, 2> results{};
  {
    const auto queue = make_queue();
    queue->submit({Direction::Read, -1, 0, target_, [&](std::int64_t n) { results[0] = n; }});
    queue->submit(
        {Direction::Read, file.descriptor(), 0, source_, [&](std::int64_t n) { results[1] = n; }});
  }
  EXPECT_EQ(results[0], -EBADF);
  EXPECT_EQ(results[1], kAlignment);
}

TEST_P(Queue, StripesOverEveryDirectoryWithFilesThatHaveNoName) {
  std::set<int> files;
  const auto store = make_store([&](IoRequest& request, std::uint64_t) {
    files.insert(request.file);
    return true;
  });
  expect_round_trip(*store);
  ASSERT_EQ(files.size(), 3);
  off_t total = 0;
  for (const int file : files) {
    struct stat facts {};
    ASSERT_EQ(fstat(file, &facts), 0);
    EXPECT_EQ(facts.st_nlink, 0);
    EXPECT_NE(fcntl(file, F_GETFD) & FD_CLOEXEC, 0);
    total += facts.st_size;
  }
  EXPECT_EQ(total, kBytes);
  EXPECT_TRUE(std::filesystem::is_empty(scratch_.path()));
}

TEST_P(Queue, ReachesOffsetsPastFourGibibytesInOneFile) {
  constexpr std::uint64_t kOffset = std::uint64_t{1} << 32;
  StripedStore store({&scratch_.path(), 1}, kOffset + kBytes, make_queue(), ignore);
  expect_round_trip(store, kOffset);
  transfer(store, Direction::Read, 0, target_);
  EXPECT_EQ(std::count(target_.begin(), target_.end(), std::byte{0}), kBytes);
}

TEST_P(Queue, CompletesShortAndInterruptedTransfers) {
  expect_round_trip(*make_store([](IoRequest& request, std::uint64_t number) {
    request.buffer = request.buffer.first(std::min(request.buffer.size(), 24 * kAlignment));
    if (number % 5 == 1) report_instead(request, number % 2 == 0 ? -EINTR : -EAGAIN);
    if (number % 5 == 3) report_instead(request, 1000);
    return true;
  }));
}

TEST_P(Queue, RaisesOtherFaultsWithPathAndCause) {
  for (const auto& [result, cause] : {std::pair{-ENOSPC, "No space left"},
                                      {-EIO, "Input/output error"},
                                      {0, "shorter"},
                                      {-EINTR, "Interrupted"}}) {
    const auto store = make_store([result = result](IoRequest& request, std::uint64_t number) {
      request.buffer = request.buffer.first(number >= 2 ? kAlignment : request.buffer.size());
      if (number >= 2) report_instead(request, result);
      return true;
    });
    EXPECT_TRUE(throws<IoError>([&] { transfer(*store, Direction::Read, 0, target_); },
                                {scratch_.path().string(), cause}));
  }
}

INSTANTIATE_TEST_SUITE_P(With, Queue, testing::Values(IoBackend::IoUring, IoBackend::Threads),
                         [](const auto& info) { return info.index == 0 ? "IoUring" : "Threads"; });

TEST(ScratchDirectory, IsRefusedIfItIsRamOrCannotBeMade) {
  const auto check = [](const std::filesystem::path& directory) {
    nvme::scratch_capacity({&directory, 1});
  };
  EXPECT_TRUE(throws<ConfigError>([&] { check("/dev/shm"); }, {"tmpfs", "RAM"}));
  const Scratch scratch;
  EXPECT_TRUE(throws<ConfigError>([&] { check(scratch.path() / "unmounted/job"); },
                                  {"unmounted/job", "nvme_dirs"}));
}

TEST(HostPool, IsNotInheritedByAForkedChild) {
  const offload::HostPool pool(3 * kAlignment);
  const pid_t child = fork();
  if (child == 0) _exit(syscall(SYS_msync, pool.memory().data(), kAlignment, 1) == 0 ? 1 : 0);
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(pool.memory().size(), 3 * kAlignment);
}

TEST(Uring, RegistersOneGibAtMost) {
  constexpr std::size_t kGiB = std::size_t{1} << 30;
  auto* memory = static_cast<std::byte*>(
      mmap(nullptr, 3 * kGiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::string refusal;
  const auto queue = nvme::make_io_queue(IoBackend::Auto, 1, {memory, 3 * kGiB},
                                         [&](const std::string& text) { refusal = text; });
  // Registering a page makes it resident.
  unsigned char inside = 0;
  unsigned char beyond = 0;
  mincore(memory + kGiB - kAlignment, kAlignment, &inside);
  mincore(memory + 2 * kGiB, kAlignment, &beyond);
  munmap(memory, 3 * kGiB);
  if (!refusal.empty()) GTEST_SKIP() << refusal;
  EXPECT_EQ(inside & 1, 1);
  EXPECT_EQ(beyond & 1, 0);
}

}  // namespace
}  // namespace overspill::test
