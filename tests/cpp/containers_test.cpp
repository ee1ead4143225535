// What a container may deny.

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <thread>

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

/// For this thread and those that it starts, where the call's argument of this number has `value`
/// under the mask.
void deny(unsigned call, unsigned error, unsigned argument = 0, unsigned mask = 0,
          unsigned value = 0) {
  const unsigned place = offsetof(seccomp_data, args) + 8 * argument;
  std::array<sock_filter, 7> rules{
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, place),
       BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Trains, saves and loads under the restriction, and returns the warnings.
std::string train_despite(const std::function<void()>& restriction) {
  const Scratch place;
  Job job{.config = {.weights = Tier::Nvme, .optimizer = Tier::Nvme}, .save_to = place.path()};
  Outcome expected = train(job);
  std::vector<std::string> warnings;
  std::jthread([&] {
    restriction();
    job.config.on_warning = [&](const std::string& text) { warnings.push_back(text); };
    EXPECT_TRUE(same_bits(train(job), expected));
    expected.norms.clear();
    EXPECT_TRUE(same_bits(train({.steps = 0, .load_from = place.path()}), expected));
  }).join();
  EXPECT_EQ(warnings.size(), 1);
  return warnings.empty() ? "" : warnings[0];
}

class Containers : public testing::Test {
 protected:
  void SetUp() override {
    try {
      nvme::make_uring_queue(1, {});
    } catch (const IoError& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_F(Containers, WithoutIoUringOnlyAutoFallsBack) {
  const std::string warning = train_despite([] {
    deny(SYS_io_uring_setup, EPERM);
    EXPECT_TRUE(throws<ConfigError>([] { nvme::make_io_queue(IoBackend::IoUring, 4, {}, {}); },
                                    {"io=threads"}));
  });
  EXPECT_NE(warning.find("io_uring is not available (Operation not permitted"), std::string::npos);
}

TEST_F(Containers, WithoutDirectIo) {
  const std::string warning = train_despite([] { deny(SYS_fcntl, EINVAL, 2, O_DIRECT, O_DIRECT); });
  EXPECT_NE(warning.find("no direct I/O"), std::string::npos);
}

TEST_F(Containers, WithLittleLockableMemory) {
  // Root ignores the limit itself, so this gives its error to opcode 0, which registers buffers.
  const std::string warning = train_despite([] { deny(SYS_io_uring_register, ENOMEM, 1, ~0U, 0); });
  EXPECT_NE(warning.find("locked memory"), std::string::npos);
}

TEST_F(Containers, WithoutNumaCalls) {
  std::jthread([] {
    deny(SYS_mbind, EPERM);
    deny(SYS_get_mempolicy, EPERM);
    std::string warnings;
    const offload::HostPool pool(4096, 0, [&](const std::string& text) { warnings += text; });
    EXPECT_EQ(pool.memory()[4095], std::byte{0});
    EXPECT_NE(warnings.find("NUMA node 0 (Operation not permitted)"), std::string::npos);
  }).join();
}

}  // namespace
}  // namespace overspill::test
