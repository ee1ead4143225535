// Groups of micro-batches that go through each unit on one fetch.

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

void put_all_on(Tier tier, Config& config) {
  config.weights = config.gradients = config.optimizer = tier;
}

class Lockstep : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override { SKIP_UNLESS_AVAILABLE(GetParam(), 1); }

  Job job_{.micro_batches = 4, .kind = GetParam()};
};

TEST_P(Lockstep, AWholeStepOnOneRankHasTheBitsOfOneAfterAnother) {
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    for (const Precision sums : {Precision::Same, Precision::Float32}) {
      job_.model = toy_model(dtype);
      job_.config = {.gradient_dtype = sums};
      const Outcome expected = train(job_);
      EXPECT_EQ(expected.plan.lockstep, 1);
      job_.config.lockstep = 4;
      for (const Tier tier : kTiers) {
        put_all_on(tier, job_.config);
        job_.in_backward = ++job_.seed % 2 == 0;
        job_.backends.tuning.smallest_pools = job_.seed % 4 < 2;
        const Outcome outcome = train(job_);
        EXPECT_EQ(outcome.plan.lockstep, 4);
        EXPECT_TRUE(same_bits(outcome, expected)) << job_.seed;
      }
    }
  }
}

TEST_P(Lockstep, AStepOfManyMovesTheBytesOfAStepOfOne) {
  put_all_on(Tier::Nvme, job_.config);
  for (const int ranks : {1, 2}) {
    SKIP_UNLESS_AVAILABLE(GetParam(), ranks);
    job_.ranks = ranks;
    const auto totals = [&](int micro_batches, int lockstep) {
      job_.micro_batches = micro_batches;
      job_.config.lockstep = lockstep;
      const Stats stats = train(job_).stats.back();
      return std::array{stats.nvme_read_bytes, stats.nvme_written_bytes, stats.fetches,
                        stats.collective_bytes};
    };
    job_.backends.tuning.smallest_pools = true;
    const auto of_one = totals(1, 8);
    EXPECT_EQ(totals(8, 8), of_one);
    EXPECT_GT(totals(8, 1)[0], 2 * of_one[0]);
  }
}

TEST_P(Lockstep, MatchesWhereMicroBatchesAndRanksDiverge) {
  job_.micro_batches = 5;
  job_.path = [](Sample sample) {
    const int choice = (sample.step + sample.micro_batch + sample.rank) % 3;
    if (choice == 0) return std::vector<std::size_t>{0, 1, 2, 2, 3, 0};
    return choice == 1 ? std::vector<std::size_t>{0, 2, 0} : std::vector<std::size_t>{0, 1, 3};
  };
  job_.unused = [](Sample sample, TensorId id) {
    return id == TensorId{1, 3} || (id == TensorId{2, 1} && sample.micro_batch % 3 != 1);
  };
  job_.config.lockstep = 3;
  for (const auto& [ranks, stage] : {std::pair{1, 3}, {2, 0}, {2, 1}, {3, 2}, {2, 3}, {3, 3}}) {
    SKIP_UNLESS_AVAILABLE(GetParam(), ranks);
    job_.ranks = ranks;
    job_.config.stage = stage;
    put_all_on(stage == 3 ? Tier::Nvme : Tier::Device, job_.config);
    for (const bool in_backward : {false, true}) {
      job_.in_backward = in_backward;
      job_.max_norm = in_backward ? 0 : 1;
      job_.backends.tuning.smallest_pools = ++job_.seed % 3 == 0;
      EXPECT_TRUE(matches(train(job_), reference(job_), 1e-5)) << job_.seed;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Lockstep, kEveryKind, kind_name);

/// Two units of two bf16 numbers, on the CPU.
class Summer {
 public:
  explicit Summer(Config config, const World& world = {})
      : engine(kModel, on_the_cpu(std::move(config)), world) {
    engine.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
      std::ranges::fill(out, std::byte{0});
    });
  }

  /// Gives a gradient to one tensor of a unit.
  void hold(TensorId id, float value) {
    const BFloat16 gradient = BFloat16::from(value);
    std::array<const void*, 2> sources{};
    sources.at(id.index) = &gradient;
    engine.submit(id.unit, sources, {}, Submission::Hold);
  }

  float gradient(TensorId id) {
    float value = 0;
    engine.read(id, Field::Gradient, DType::Float32, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  static inline const ModelSpec kModel{
      {"first", {{"a", {1}, DType::BFloat16}, {"b", {1}, DType::BFloat16}}},
      {"second", {{"c", {1}, DType::BFloat16}, {"d", {1}, DType::BFloat16}}}};
  Engine engine;

 private:
  static Config on_the_cpu(Config config) {
    config.device = DeviceKind::Cpu;
    return config;
  }
};

TEST(HeldSum, CountsEverySmallTermInFp32) {
  for (const int ranks : {1, 2}) {
    on_ranks(ranks, [](const World& world) {
      Summer summer({.stage = 3, .gradient_dtype = Precision::Float32, .lockstep = 300}, world);
      summer.hold({0, 0}, 1024);
      for (int term = 0; term < 257; ++term) summer.hold({0, 0}, 1);
      summer.engine.barrier();
      EXPECT_EQ(summer.gradient({0, 0}), 1281);
      EXPECT_FALSE(summer.engine.has_gradient({0, 1}));
      summer.engine.close();
    });
  }
}

TEST(HeldSum, IsNeitherLostNorKeptByAccident) {
  Summer summer({.lockstep = 2});
  Engine& engine = summer.engine;
  const Scratch scratch;
  summer.hold({1, 0}, 1);
  EXPECT_TRUE(engine.has_gradient({1, 0}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.save(scratch.path()); }, {"second", "submit_held"}));
  const std::array some{TensorId{1, 0}};
  EXPECT_TRUE(throws<UsageError>([&] { engine.zero_grad(some); }, {"submit_held"}));
  engine.zero_grad();
  EXPECT_FALSE(engine.has_gradient({1, 0}));

  summer.hold({1, 0}, 3);
  engine.gradients(1).get<BFloat16>(0)[0] = BFloat16::from(100);  // This lease is dropped.
  summer.hold({0, 1}, 1);
  summer.hold({0, 1}, 3);
  EXPECT_DOUBLE_EQ(engine.clip_grad_norm(10), 5);
}

TEST(HeldSum, NeedsASlotForLeasesThatTheWorkloadMustAskFor) {
  Workload workload = Workload::dense(Summer::kModel, 1);
  workload.copies_gradients = true;
  on_ranks(2, [&](const World& world) {
    Summer summer({.workload = workload, .lockstep = 2}, world);
    summer.hold({0, 0}, 2);
    EXPECT_TRUE(throws<UsageError>([&] { summer.engine.gradients(0); }, {"copies_gradients"}));
    EXPECT_EQ(summer.gradient({0, 0}), 2);
    summer.engine.close();
  });
}

TEST(LockstepSetting, IsAutoOrACountThatAllRanksShare) {
  Config config;
  config.set("lockstep", "8");
  EXPECT_EQ(config.lockstep, 8);
  config.set_json(R"({"lockstep": "auto"})");
  EXPECT_FALSE(config.lockstep);
  EXPECT_TRUE(throws<ConfigError>([&] { config.set("lockstep", "0"); }, {"lockstep"}));
  EXPECT_TRUE(throws<ConfigError>([] { Config{.lockstep = -1}.validate(); }, {"lockstep"}));
  const auto unequal = [](const World& world) {
    const Summer summer({.lockstep = 1 + world.rank}, world);
  };
  for (const std::string& error : try_on_ranks(2, unequal)) {
    EXPECT_NE(error.find("lockstep"), std::string::npos) << error;
  }
}

}  // namespace
}  // namespace overspill::test
