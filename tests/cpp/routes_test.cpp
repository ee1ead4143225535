// Where and when an update runs changes no bit.

#include <random>

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

/// Accumulates and clips. One unit is left out of a step, one tensor is never used, and one step
/// is skipped.
Job eventful_job(DType dtype, int ranks, Kind kind) {
  Job job{.model = toy_model(dtype), .ranks = ranks, .steps = 5, .micro_batches = 2, .max_norm = 1};
  job.kind = kind;
  job.config.stage = 3;
  job.path = [](Sample sample) {
    return sample.step == 2 ? std::vector<std::size_t>{0, 2, 3, 0}
                            : std::vector<std::size_t>{0, 1, 2, 3};
  };
  job.unused = [](Sample, TensorId id) { return id == TensorId{1, 3}; };
  job.infinite = [](Sample sample, TensorId id) {
    return sample.step == 3 && sample.rank == 0 && id.unit == 2;
  };
  return job;
}

class Routes : public testing::TestWithParam<Kind> {
 protected:
  /// Tries one in `stride` of the 108 mixes of homes, `update` and `write_moments`.
  void check_mixes(DType dtype, int ranks, int stride) {
    SKIP_UNLESS_AVAILABLE(GetParam(), ranks);
    const Scratch saves;
    Job job = eventful_job(dtype, ranks, GetParam());
    const Outcome expected = train(job);
    ASSERT_TRUE(matches(expected, reference(job), dtype == DType::Float32 ? 1e-5 : 1e-2));
    for (int mix = 0; mix < 108; mix += stride) {
      SCOPED_TRACE(testing::Message() << "mix " << mix);
      job.config.update = mix % 2 == 0 ? UpdateOn::Host : UpdateOn::Device;
      job.config.write_moments = mix / 2 % 2 == 0 ? WriteMoments::Backward : WriteMoments::Forward;
      job.config.optimizer = kTiers.at(mix / 4 % 3);
      job.config.gradients = kTiers.at(mix / 12 % 3);
      job.config.weights = kTiers.at(mix / 36);
      job.seed = mix;
      std::mt19937 random(mix);
      job.backends.tuning.smallest_pools = random() % 2 == 0;
      job.backends.amend_recipe = [keeps = random() % 2 == 0](detail::Recipe& recipe) {
        recipe.keeps_gradients = keeps;
      };
      const auto save = [&, step = 1 + static_cast<int>(random() % 4)](Engine& engine, Sample at) {
        if (at.step == step && at.micro_batch == 0) engine.save(saves.path());
      };
      job.before_forward = job.before_backward = nullptr;
      (random() % 2 == 0 ? job.before_forward : job.before_backward) = save;
      const Outcome outcome = train(job);
      ASSERT_TRUE(same_bits(outcome, expected));

      const std::uint64_t away =
          outcome.plan.optimizer_bytes[Tier::Host] + outcome.plan.optimizer_bytes[Tier::Nvme];
      ASSERT_EQ(outcome.plan.device_updated_bytes, mix % 2 == 0 ? 0 : away);
      ASSERT_EQ(outcome.plan.late_moment_bytes, mix / 2 % 2 == 0 ? away : 0);
    }
  }
};

TEST_P(Routes, MixesGiveTheSameBitsOnOneRank) {
  check_mixes(DType::BFloat16, 1, 5);
  check_mixes(DType::Float32, 1, 19);
}

TEST_P(Routes, MixesGiveTheSameBitsOnTwoAndThreeRanks) {
  check_mixes(DType::BFloat16, 2, 23);
  check_mixes(DType::Float32, 3, 29);
}

TEST_P(Routes, DISABLED_EveryMixGivesTheSameBitsOnOneTwoAndThreeRanks) {
  for (const int ranks : {1, 2, 3}) check_mixes(DType::BFloat16, ranks, 1);
}

TEST_P(Routes, HostAndDeviceShareTheUpdateAndASaveResumes) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  const Scratch saves;
  Job job = eventful_job(DType::BFloat16, 1, GetParam());
  job.infinite = nullptr;
  const Outcome expected = train(job);
  job.config.optimizer = Tier::Nvme;
  job.backends.wrap_queue = with_fault(slow_disk(1));
  job.backends.amend_recipe = [](detail::Recipe& recipe) {
    recipe.streamed_from_nvme = recipe.late_moments = detail::kWhole * 3 / 4;
    recipe.keeps_gradients = true;
  };
  job.before_backward = [&](Engine& engine, Sample at) {
    if (at.step == 2 && at.micro_batch == 0) engine.save(saves.path());
  };
  const Outcome shared = train(job);
  EXPECT_TRUE(same_bits(shared, expected));
  for (const std::uint64_t part :
       {shared.plan.device_updated_bytes, shared.plan.late_moment_bytes}) {
    EXPECT_GT(part, 0);
    EXPECT_LT(part, shared.plan.optimizer_bytes[Tier::Nvme]);
  }
  job.before_backward = nullptr;
  job.load_from = saves.path();
  job.first_step = 2;
  const Outcome resumed = train(job);
  EXPECT_EQ(resumed.weights, expected.weights);
  EXPECT_EQ(resumed.exp_avg_sq, expected.exp_avg_sq);
}

TEST_P(Routes, AnEarlyReductionChangesNoBitWhetherItsGuessIsRightOrWrong) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  Job job{.model = toy_model(DType::BFloat16), .ranks = 3, .steps = 7, .max_norm = 1};
  job.kind = GetParam();
  // The guess is right in step 1. Then all ranks do more, then less, and then only one does more.
  job.path = [](Sample sample) {
    std::vector<std::size_t> path{0, 1, 2, 3};
    if (sample.step == 2 || (sample.step == 4 && sample.rank == 1)) path.push_back(1);
    return path;
  };
  job.micro_batches = 2;
  for (const int stage : {0, 1}) {
    std::vector<Outcome> outcomes;
    for (const bool early : {false, true}) {
      job.config = {.stage = stage, .optimizer = stage == 0 ? Tier::Device : Tier::Host};
      job.backends.amend_recipe = [=](detail::Recipe& recipe) { recipe.reduces_early = early; };
      outcomes.push_back(train(job));
    }
    EXPECT_TRUE(same_bits(outcomes[1], outcomes[0]));
    const auto sent = [&](bool early, int step) {
      const std::vector<Stats>& stats = outcomes[early ? 1 : 0].stats;
      return stats[step].collective_bytes - stats[step - 1].collective_bytes;
    };
    EXPECT_EQ(sent(true, 1), sent(false, 1));
    EXPECT_GT(sent(true, 2), sent(false, 2));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Routes, kEveryKind, kind_name);

TEST(EarlyReduction, IsTakenBackWhenOneRankDropsItsGradients) {
  const ModelSpec model{{"unit", {{"tensor", {4096}}}}};
  const std::array groups{Group{trainable_tensors(model)}};
  const detail::Backends backends{
      .amend_recipe = [](auto& recipe) { recipe.reduces_early = true; }};
  on_ranks(2, [&](const World& world) {
    Engine engine = backends.open(model, {.stage = 1, .device = DeviceKind::Cpu}, world);
    engine.load_weights([](auto...) {});
    for (const bool drops : {false, false, true}) {
      Gradients gradients = engine.gradients(0);
      std::ranges::fill(gradients.get<float>(0), world.rank == 0 ? 2 : 6);
      engine.submit(std::move(gradients));
      engine.end_backward();
      if (drops && world.rank == 1) engine.zero_grad();
      EXPECT_EQ(engine.step(groups).grad_norm, 64 * (drops ? 1 : 4));
    }
    engine.close();
  });
}

TEST(Hints, MayDifferBetweenRanksThatStillGetOnePlan) {
  std::array<std::string, 2> plans;
  on_ranks(2, [&](const World& world) {
    const Config config{.device = DeviceKind::Cpu, .tokens = world.rank == 0 ? 1 : 1 << 30};
    Engine engine({{"unit", {{"tensor", {1 << 22}}}}}, config, world);
    plans.at(world.rank) = engine.plan().reason;
    engine.close();
  });
  EXPECT_EQ(plans[0], plans[1]);
  EXPECT_NE(plans[0].find("faster than stage 0"), std::string::npos) << plans[0];
}

}  // namespace
}  // namespace overspill::test
