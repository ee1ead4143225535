// Whole jobs on several ranks.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

/// Moves every plane that the stage shards.
Config config_for(int stage, Tier tier) {
  const auto from = [&](int first) { return stage >= first ? tier : Tier::Device; };
  return {.stage = stage, .weights = from(3), .gradients = from(2), .optimizer = from(1)};
}

class Ranks : public testing::TestWithParam<Kind> {
 protected:
  void check_every_stage(Job job, std::initializer_list<Tier> tiers, double tolerance = 1e-5) {
    SKIP_UNLESS_AVAILABLE(GetParam(), job.ranks);
    job.kind = GetParam();
    const Outcome expected = reference(job);
    for (int stage = 0; stage <= 3; ++stage) {
      std::optional<Outcome> first;
      for (const Tier tier : tiers) {
        if (stage == 0 && first) continue;
        SCOPED_TRACE(testing::Message() << "stage " << stage << " on " << name_of(tier));
        const Precision precision = job.config.reduce_dtype;
        job.config = config_for(stage, tier);
        job.config.reduce_dtype = job.config.gradient_dtype = precision;
        job.backends.tuning.smallest_pools = tier == Tier::Nvme;
        ++job.seed;
        const Outcome outcome = train(job);
        ASSERT_TRUE(matches(outcome, expected, tolerance));
        if (!first) first = outcome;
        ASSERT_TRUE(same_bits(outcome, *first));
      }
    }
  }
};

TEST_P(Ranks, TwoClipAndAccumulateOnEveryTier) {
  check_every_stage({.ranks = 2, .micro_batches = 2, .max_norm = 1},
                    {Tier::Device, Tier::Host, Tier::Nvme});
}

TEST_P(Ranks, ThreeUpdateInsideBackward) {
  check_every_stage({.ranks = 3, .in_backward = true}, {Tier::Device, Tier::Nvme});
  check_every_stage({.ranks = 3, .micro_batches = 2, .in_backward = true}, {Tier::Host});
}

TEST_P(Ranks, EightClipAndAccumulate) {
  check_every_stage({.ranks = 8, .steps = 2, .micro_batches = 2, .max_norm = 1}, {Tier::Nvme});
}

TEST_P(Ranks, TwoTrainInBf16WithEitherPrecisionOfSums) {
  Job job{.model = toy_model(DType::BFloat16), .ranks = 2, .micro_batches = 2};
  check_every_stage(job, {Tier::Device, Tier::Nvme}, 1e-2);
  job.config.reduce_dtype = Precision::Float32;
  check_every_stage(job, {Tier::Host}, 3e-3);
}

TEST_P(Ranks, ThreeRunDifferentUnits) {
  Job job{.ranks = 3, .micro_batches = 2};
  job.path = [](Sample sample) {
    std::vector<std::size_t> path{0};
    path.insert(path.end(), (sample.rank + sample.step) % 3, 1);
    if (sample.rank == 0) path.push_back(2);
    if (sample.step == 1) path.push_back(3);
    if (sample.rank == 2) path.push_back(0);
    return path;
  };
  job.unused = [](Sample sample, TensorId id) { return id == TensorId{1, 0} && sample.rank != 1; };
  check_every_stage(job, {Tier::Device, Tier::Nvme});
  job.in_backward = true;
  check_every_stage(job, {Tier::Nvme});
}

TEST_P(Ranks, TwoSkipAStepThatIsNotFiniteOnOne) {
  Job job{.ranks = 2, .micro_batches = 2, .max_norm = 1};
  job.infinite = [](Sample sample, TensorId id) {
    return sample.step == 1 && sample.rank == 1 && id.unit == 0;
  };
  check_every_stage(job, {Tier::Host});
}

TEST_P(Ranks, AllHearOfOneRanksBrokenDrive) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  const Scratch scratch;
  for (const std::uint64_t healthy_requests : {2, 25, 60}) {
    const std::vector<std::string> errors = try_on_ranks(3, [&](const World& world) {
      Job job{.config = config_for(3, Tier::Nvme), .kind = GetParam()};
      job.config.nvme_dirs = {scratch.path()};
      job.config.timeout = 5;
      job.backends.wrap_queue = with_fault([&](nvme::IoRequest& request, std::uint64_t number) {
        if (world.rank == 1 && number >= healthy_requests) report_instead(request, -EIO);
        return true;
      });
      train(job, world);
    });
    for (const std::string& error : errors) {
      EXPECT_NE(error.find("Input/output error"), std::string::npos) << error;
      EXPECT_NE(error.find(scratch.path()), std::string::npos) << error;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Ranks, kEveryKind, kind_name);

TEST(Theory, StateAndTrafficPerRankAtEachStage) {
  constexpr double kRanks = 4;
  constexpr double kParameters = 8 * 8192;
  constexpr double kV = 2 * kParameters * (kRanks - 1) / kRanks;
  constexpr std::array kState{14.0, 4 + 10 / kRanks, 2 + 12 / kRanks, 14 / kRanks};
  for (int variant = 0; variant < 12; ++variant) {
    const int stage = variant % 4;
    const int k = variant / 4 == 1 ? 3 : 1;
    SCOPED_TRACE(variant);
    Job job{.model = {},
            .config = config_for(stage, Tier::Device),
            .ranks = 4,
            .micro_batches = k,
            .in_backward = variant >= 8};
    for (int i = 0; i < 8; ++i)
      job.model.push_back({"unit", {{std::to_string(i), {8192}, DType::BFloat16}}});
    const Outcome outcome = train(job);
    EXPECT_EQ(outcome.plan.state_bytes(Tier::Device), kState.at(stage) * kParameters);
    const auto sent =
        static_cast<double>(outcome.stats[2].collective_bytes - outcome.stats[1].collective_bytes);
    if (stage < 3) {
      EXPECT_EQ(sent, (stage < 2 ? 2 : k + 1) * kV);
    } else {
      EXPECT_LE(sent, 3 * k * kV);
      EXPECT_GE(sent, 2 * k * kV);
    }
  }
}

enum class Ending : std::uint8_t { Finished, Abandoned };

/// Takes a step inside backward in which the first element's gradient is infinite, saves, and
/// returns the step counts.
std::vector<std::uint64_t> step_past_an_infinity(const World& world, Ending ending,
                                                 const std::vector<TensorSpec>& tensors,
                                                 const std::filesystem::path& saved) {
  const ModelSpec model{{"unit", tensors}};
  const std::array groups{Group{trainable_tensors(model)}};
  Engine engine(model, {.stage = 3, .device = DeviceKind::Cpu}, world);
  engine.load_weights([](auto...) {});
  engine.begin_step(groups);
  Gradients gradients = engine.gradients(0);
  for (std::size_t i = 0; i < tensors.size(); ++i) std::ranges::fill(gradients.get<float>(i), 1);
  gradients.get<float>(0)[0] = INFINITY;
  engine.submit(std::move(gradients), Submission::Last);
  if (ending == Ending::Abandoned) {
    engine.abandon_step();
  } else {
    EXPECT_TRUE(throws<NonFiniteError>([&] { engine.finish_step(); }, {"partial"}));
  }
  engine.save(saved);
  EXPECT_FALSE(engine.step(groups).skipped);
  std::vector<std::uint64_t> counts;
  for (const TensorId id : groups[0].tensors) {
    counts.push_back(engine.step_count(id));
    EXPECT_EQ(Checkpoint(saved).step_count(tensors[id.index].name), counts.back());
  }
  engine.close();
  return counts;
}

TEST(PartialStep, CountsForATensorIfAnyOfItsShardsTookItAndTrainingGoesOn) {
  using Counts = std::vector<std::uint64_t>;
  for (const Ending ending : {Ending::Finished, Ending::Abandoned}) {
    const Scratch scratch;
    on_ranks(2, [&](const World& world) {
      EXPECT_EQ(step_past_an_infinity(world, ending, {{"low", {2048}}, {"high", {2048}}},
                                      scratch.path() / "two"),
                (Counts{0, 1}));
      EXPECT_EQ(step_past_an_infinity(world, ending, {{"both", {4096}}}, scratch.path() / "one"),
                Counts{1});
    });
  }
}

Engine small_engine(const World& world, double timeout = 60) {
  Engine engine({{"unit", {{"tensor", {4}}}}}, {.device = DeviceKind::Cpu, .timeout = timeout},
                world);
  engine.load_weights([](auto...) {});
  return engine;
}

TEST(Divergence, ABarrierWaitsForAllRanksAndServesTheirFetches) {
  constexpr std::uint64_t kElements = 1 << 14;  // Enough that each rank holds a part.
  std::atomic<bool> fetched = false;
  on_ranks(2, [&](const World& world) {
    Engine engine({{"unit", {{"tensor", {kElements}}}}},
                  {.stage = 3, .device = DeviceKind::Cpu, .timeout = 60}, world);
    engine.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
      std::fill_n(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float), 7.0F);
    });
    if (world.rank == 1) {
      const Weights weights = engine.fetch(0);
      const auto* values = static_cast<const float*>(weights.tensors()[0].data);
      EXPECT_EQ(std::count(values, values + kElements, 7.0F), kElements);
      fetched = true;
    }
    engine.barrier();
    EXPECT_TRUE(fetched);
    engine.close();
  });
}

TEST(Divergence, DifferentCallsOrSettingsAreAnErrorOnEveryRank) {
  on_ranks(2, [](const World& world) {
    Engine engine = small_engine(world);
    EXPECT_TRUE(
        throws<RankError>([&] { world.rank == 0 ? engine.mean(1) : engine.clip_grad_norm(1); },
                          {"rank 0 is at a mean", "rank 1 at clip_grad_norm"}));
  });
  on_ranks(2, [](const World& world) {
    const std::array groups{Group{{{0, 0}}, 0.1 * world.rank}};
    EXPECT_TRUE(throws<RankError>([&] { small_engine(world).step(groups); }, {"diverged"}));
  });
  on_ranks(2, [](const World& world) {
    const ModelSpec model{{"unit", {{"tensor", {4}, DType::Float32, world.rank == 0}}}};
    EXPECT_TRUE(throws<ConfigError>([&] { Engine(model, {.device = DeviceKind::Cpu}, world); },
                                    {"differ in their model"}));
  });
}

TEST(Divergence, ARankThatLeavesOrStopsIsNamed) {
  on_ranks(2, [](const World& world) {
    Engine engine = small_engine(world);
    if (world.rank == 1) return;
    EXPECT_TRUE(throws<RankError>([&] { engine.mean(1); }, {"Rank 1 has died or left"}));
  });
  std::promise<void> heard;
  on_ranks(2, [&](const World& world) {
    Engine engine = small_engine(world, 2);
    if (world.rank == 1) return heard.get_future().wait();
    EXPECT_TRUE(throws<RankError>([&] { engine.mean(1); }, {"Rank 1 has not answered for 2 s"}));
    heard.set_value();
  });
}

TEST(Interrupt, EndsTheWaitForARankThatIsBusyElsewhere) {
  std::promise<void> gave_up;
  on_ranks(2, [&](const World& world) {
    Engine engine = small_engine(world, 600);
    if (world.rank == 1) return gave_up.get_future().wait();
    const KeepsInterrupting ctrl_c;
    EXPECT_TRUE(throws<InterruptedError>([&] { engine.mean(1); }));
    gave_up.set_value();
  });
}

TEST(Interrupt, EndsTheWaitForARankThatNeverStarts) {
  on_ranks(2, [&](const World& world) {
    if (world.rank == 1) return;
    const KeepsInterrupting ctrl_c;
    EXPECT_TRUE(throws<InterruptedError>([&] { small_engine(world, 600); }));
  });
}

}  // namespace
}  // namespace overspill::test
