// The engine on a CUDA and an NCCL that go wrong.

#include "tests/cpp/standin/misbehaviour.h"

#include <cuda_runtime_api.h>

#include <latch>
#include <set>
#include <thread>

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

using standin::Misbehaviour;
using standin::Mishap;

Job short_job(int ranks) {
  return {.model = {{"first", {{"first", {5000}}}}, {"second", {{"second", {5000}}}}},
          .config = {.stage = 3, .optimizer = Tier::Host, .timeout = 30},
          .ranks = ranks,
          .steps = 1,
          .max_norm = 1,
          .kind = Kind::Gpu};
}

/// Each rank gives the right bits, or an error that is no timeout. Returns whether any gave one.
bool expect_right_or_refused(int ranks, const Outcome& expected) {
  const std::vector<std::string> errors = try_on_ranks(ranks, [&](World world) {
    ++world.local_rank;  // A thread starts on GPU 0, which would hide a failure to select one.
    EXPECT_TRUE(same_bits(train(short_job(ranks), world), expected));
  });
  for (const std::string& error : errors) {
    EXPECT_EQ(error.find("timeout"), std::string::npos) << error;
    EXPECT_EQ(error.find("timed out"), std::string::npos) << error;
  }
  return errors != std::vector<std::string>(ranks);
}

/// Makes the first, the middle and the last use of each function fail in turn.
void fail_every_call(int ranks, int gpu, Mishap mishap, const std::string& prefix = "") {
  const Outcome expected = train(short_job(ranks));
  std::map<std::string, int> calls;
  {
    const Misbehaviour counter(Mishap::None, "", 1, gpu);
    ASSERT_FALSE(expect_right_or_refused(ranks, expected));
    calls = counter.calls();
  }
  std::erase_if(calls, [&](const auto& call) { return !call.first.starts_with(prefix); });
  std::size_t refusals = 0;
  for (const auto& [call, count] : calls) {
    for (const int number : std::set{1, (count + 1) / 2, count}) {
      SCOPED_TRACE(testing::Message() << call << " " << number << " of " << count);
      const Misbehaviour failure(mishap, call, number, gpu);
      refusals += expect_right_or_refused(ranks, expected) ? 1 : 0;
    }
  }
  EXPECT_GE(refusals, std::max<std::size_t>(calls.size(), 1));
}

TEST(Misbehaviours, AnyCudaCallMayFailOnce) {
  fail_every_call(1, standin::kAnyGpu, Mishap::Fails);
}

TEST(Misbehaviours, AnyCudaCallMaySpoilItsDevice) {
  fail_every_call(1, standin::kAnyGpu, Mishap::Sticks);
}

TEST(Misbehaviours, AnyNcclCallMayFailOnOneRank) {
  fail_every_call(2, 2, Mishap::Fails, "nccl");
}

TEST(Misbehaviours, AnyKernelMaySpoilOneRanksDevice) {
  fail_every_call(2, 2, Mishap::Sticks, "kernel");
}

Engine loaded(const World& world, const Config& config, const detail::Backends& backends = {},
              std::uint64_t elements = 6144) {
  Engine engine = backends.open({{"unit", {{"tensor", {elements}}}}}, config, world);
  engine.load_weights([](auto...) {});
  return engine;
}

/// As `item()` does.
void wait_for_default_stream(const World& world) {
  cudaSetDevice(world.local_rank);
  cudaStreamSynchronize(nullptr);
}

TEST(Misbehaviours, APeerThatNeverRunsItsCollectiveFreesTrainersThatWaitInCuda) {
  const Misbehaviour never(Mishap::Hangs, "ncclAllGather", 3, 1);  // Two are the warm-up's.
  on_ranks(3, [&](const World& world) {
    Engine engine = loaded(world, {.stage = 3, .timeout = 3});
    engine.fetch(0);
    wait_for_default_stream(world);
    EXPECT_TRUE(throws<Error>([&] { engine.mean(1); }, {"3 s", "every rank has started"}));
  });
}

TEST(Misbehaviours, AWedgedPeerIsNamedToTrainersThatWaitInCuda) {
  const Misbehaviour wedge;
  std::latch told(2);
  on_ranks(3, [&](const World& world) {
    // Rank 1 would name itself, if its own deadline came first.
    const double timeout = world.rank == 1 ? 600 : 3;
    Engine engine = loaded(world, {.stage = 3, .timeout = timeout});
    if (world.rank == 1) run_in_stream(*open_device(Kind::Gpu, 1), {}, standin::hang);
    engine.fetch(0);
    if (world.rank == 1) {
      told.wait();
      return wedge.release();
    }
    wait_for_default_stream(world);
    EXPECT_TRUE(throws<RankError>([&] { engine.mean(1); }, {"Rank 1 has not started"}));
    told.count_down();
  });
}

TEST(Misbehaviours, NoCallBlocksOnAFullStream) {
  constexpr std::uint64_t kTile = 16384;
  Engine engine =
      loaded({}, {.weights = Tier::Host, .gradients = Tier::Host, .optimizer = Tier::Host},
             {.tuning = {.tile_elements = kTile}}, 600 * kTile);
  const Misbehaviour slow_start(Mishap::Hangs, "cudaMemcpyAsync");
  const auto copies = [&] { return slow_start.calls()["cudaMemcpyAsync"]; };
  const std::jthread releaser([&] {
    // Goes on once the engine has queued all that it is going to.
    for (int seen = 0; seen == 0 || seen != copies();) {
      seen = copies();
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    }
    slow_start.release();
  });
  engine.fetch(0);
  engine.synchronize();
  EXPECT_EQ(copies(), 600);
  EXPECT_EQ(slow_start.full_streams(), 0);
}

TEST(Misbehaviours, TwoEnginesNeverOverlapTheirCollectives) {
  on_ranks(2, [](const World& world) {
    const auto device = open_device(Kind::Gpu, world.rank);
    Engine first = loaded(world, {.stage = 3, .timeout = 60});
    Engine second = loaded(world, {.stage = 3, .timeout = 60});
    const offload::OwnedStream one(*device);
    const offload::OwnedStream other(*device);
    for (int round = 0; round < 20; ++round) {
      for (const auto& [engine, stream] : {std::pair{&first, one.get()}, {&second, other.get()}}) {
        Gradients gradients = engine->gradients(0, stream);
        gradients.get<float>(0);
        engine->submit(std::move(gradients));
      }
    }
    for (Engine* engine : {&second, &first}) EXPECT_NO_THROW(engine->close());
  });
}

class MisbehaviourDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  const detail::Backends hasty_{.grace = std::chrono::milliseconds(200)};
};

TEST_F(MisbehaviourDeathTest, ATrainerThatWaitsForAWedgedDeviceIsEnded) {
  const auto wait_for_ever = [&] {
    Engine engine = loaded({}, {.weights = Tier::Host, .timeout = 1}, hasty_);
    const Misbehaviour wedge(Mishap::Hangs, "cudaMemcpyAsync");
    engine.fetch(0);
    wait_for_default_stream({});
  };
  EXPECT_EXIT(wait_for_ever(), testing::ExitedWithCode(1), "waiting for the device.*process ends");
}

TEST_F(MisbehaviourDeathTest, AnAbortThatHangsEndsTheProcess) {
  const auto give_up = [&](const World& world) {
    Engine engine = loaded(world, {.stage = 3}, hasty_);
    if (world.rank == 1) engine.abort("the data ran out");
    engine.mean(1);
  };
  const Misbehaviour stuck(Mishap::Hangs, "ncclCommAbort", 1, 0);
  EXPECT_EXIT(on_ranks(2, give_up), testing::ExitedWithCode(1),
              "Rank 1 failed: the data ran out.*stuck aborting");
}

}  // namespace
}  // namespace overspill::test
