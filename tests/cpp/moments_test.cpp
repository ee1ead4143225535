// Moments in bf16 and int8.

#include <cmath>
#include <random>

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

constexpr std::array kCompact{MomentType::BFloat16, MomentType::Int8};

class Moments : public testing::TestWithParam<Kind> {
 protected:
  static Job job_with(MomentType type, int ranks) {
    Job job{.model = toy_model(DType::BFloat16), .ranks = ranks, .steps = 4, .max_norm = 1};
    job.kind = GetParam();
    job.config.stage = 3;
    job.config.moments = type;
    job.unused = [](Sample sample, TensorId id) { return id == TensorId{2, 0} && sample.step < 3; };
    return job;
  }

  Scratch saves_;
};

TEST_P(Moments, StayCloseToFloat64AndGiveTheSameBitsOnEveryRoute) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const MomentType type : kCompact) {
    Job job = job_with(type, 1);
    const Outcome expected = train(job);
    EXPECT_TRUE(matches(expected, reference(job), type == MomentType::Int8 ? 5e-2 : 1e-2));
    for (int mix = 0; mix < 8; ++mix) {
      SCOPED_TRACE(testing::Message() << name_of(type) << ", mix " << mix);
      job.config.update = mix % 2 == 0 ? UpdateOn::Host : UpdateOn::Device;
      job.config.write_moments = mix / 2 % 2 == 0 ? WriteMoments::Backward : WriteMoments::Forward;
      job.config.optimizer = mix / 4 == 0 ? Tier::Host : Tier::Nvme;
      job.config.weights = job.config.gradients = kTiers.at(mix % 3);
      job.backends.tuning = {.tile_elements = 16384U << mix % 2, .smallest_pools = mix % 3 == 1};
      job.seed = mix;
      EXPECT_TRUE(same_bits(train(job), expected));
    }
  }
}

TEST_P(Moments, ResumeBitForBit) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const MomentType type : kCompact) {
    Job job = job_with(type, 1);
    job.config.optimizer = Tier::Nvme;
    job.before_forward = [&](Engine& engine, Sample at) {
      if (at.step == 2) engine.save(saves_.path());
    };
    Outcome expected = train(job);
    expected.norms.erase(expected.norms.begin(), expected.norms.begin() + 2);
    job = job_with(type, 1);
    job.load_from = saves_.path();
    job.first_step = 2;
    EXPECT_TRUE(same_bits(train(job), expected));
    EXPECT_EQ(Checkpoint(saves_.path()).moments(), type);
  }
}

TEST_P(Moments, ReshardBitForBitAndAreConvertedAlikeOnAnyRanks) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  const std::array every{MomentType::Float32, MomentType::BFloat16, MomentType::Int8};
  for (const MomentType saved : every) {
    Job first = job_with(saved, 2);
    first.save_to = saves_.path();
    Outcome expected = train(first);
    expected.norms.clear();
    for (const MomentType loaded : every) {
      SCOPED_TRACE(testing::Message() << name_of(saved) << " as " << name_of(loaded));
      int warnings = 0;
      const auto load = [&](int ranks, Tier optimizer) {
        Job job = job_with(loaded, ranks);
        job.steps = 0;
        job.config.optimizer = optimizer;
        job.load_from = saves_.path();
        job.config.on_warning = [&](const std::string& text) {
          if (text.find("were converted") != std::string::npos) ++warnings;
        };
        return train(job);
      };
      const Outcome alone = load(1, Tier::Nvme);
      EXPECT_TRUE(same_bits(load(3, Tier::Device), alone));
      EXPECT_EQ(warnings, saved == loaded ? 0 : 2);
      EXPECT_EQ(alone.weights, expected.weights);
      const bool exact = saved == loaded || loaded == MomentType::Float32;
      EXPECT_TRUE(exact ? same_bits(alone, expected) : matches(alone, expected, 3e-2));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Moments, kEveryKind, kind_name);

/// One tensor on the CPU, whose gradients are noise times a size for each element.
class NoisyRun {
 public:
  NoisyRun(MomentType type, std::size_t count, const World& world = {})
      : model_{{"unit", {{"tensor", {count}}}}},
        engine_(model_, {.stage = 3, .device = DeviceKind::Cpu, .moments = type}, world) {
    engine_.load_weights([](auto, auto, auto out) { std::ranges::fill(out, std::byte{0}); });
  }

  void take_steps(int steps, const std::function<float(std::size_t)>& size) {
    const std::array groups{Group{.tensors = trainable_tensors(model_), .weight_decay = 0}};
    for (int step = 0; step < steps; ++step) {
      Gradients gradients = engine_.gradients(0);
      const std::span<float> values = gradients.get<float>(0);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = size(i) * normal_(random_);
      engine_.submit(std::move(gradients));
      engine_.step(groups);
    }
  }

  std::vector<float> read(Field field, std::uint64_t first = 0) {
    std::vector<float> values(model_[0].tensors[0].elements() - first);
    engine_.read({0, 0}, field, DType::Float32, std::as_writable_bytes(std::span(values)), first);
    return values;
  }

  Engine& engine() { return engine_; }

 private:
  ModelSpec model_;
  Engine engine_;
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};

TEST(MomentsOverTime, SecondMomentsFollowThoseInFp32DownWhenGradientsShrink) {
  constexpr std::size_t kCount = 1024;
  for (const MomentType type : kCompact) {
    NoisyRun exact(MomentType::Float32, kCount);
    NoisyRun compact(type, kCount);
    for (NoisyRun* run : {&exact, &compact}) run->take_steps(300, [](auto) { return 1.0F; });
    const std::vector<float> before = exact.read(Field::ExpAvgSq);
    for (int round = 1; round <= 10; ++round) {
      for (NoisyRun* run : {&exact, &compact}) run->take_steps(100, [](auto) { return 0.01F; });
      const std::vector<float> expected = exact.read(Field::ExpAvgSq);
      const std::vector<float> actual = compact.read(Field::ExpAvgSq);
      double bias = 0;
      double error = 0;
      for (std::size_t i = 0; i < kCount; ++i) {
        bias += (actual[i] / expected[i] - 1.0) / kCount;
        error += std::abs(actual[i] / expected[i] - 1.0) / kCount;
      }
      ASSERT_LT(std::abs(bias), 0.01) << name_of(type) << ", round " << round;
      ASSERT_LT(error, 0.1) << name_of(type) << ", round " << round;
      RecordProperty(name_of(type), std::to_string(error));
    }
    EXPECT_LT(exact.read(Field::ExpAvgSq)[0], 0.4 * before[0]);
  }
}

TEST(MomentsOverTime, AnElementLearnsAsFastBesideGradientsAThousandTimesAsLarge) {
  constexpr std::size_t kCount = 1024;
  NoisyRun exact(MomentType::Float32, kCount);
  NoisyRun compact(MomentType::Int8, kCount);
  for (NoisyRun* run : {&exact, &compact}) {
    run->take_steps(100, [](std::size_t i) { return i % 64 == 0 ? 1 : 1e-3F; });
  }
  const std::vector<float> expected = exact.read(Field::Weight);
  const std::vector<float> actual = compact.read(Field::Weight);
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < kCount; ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  EXPECT_LT(std::sqrt(error / size), 0.1);
}

TEST(MomentsOverTime, DoNotDependOnTheShardsAndAreReadFromAnyElement) {
  for (const MomentType type : kCompact) {
    const Scratch saves;
    std::vector<std::vector<float>> results;
    // The mean of two or four equal gradients is exact.
    for (const int ranks : {1, 2, 4}) {
      on_ranks(ranks, [&](const World& world) {
        NoisyRun run(type, 9001, world);
        run.take_steps(3, [](auto) { return 1.0F; });
        const std::vector<float> all = run.read(Field::ExpAvg);
        EXPECT_EQ(run.read(Field::ExpAvg, 131), std::vector(all.begin() + 131, all.end()));
        if (world.rank == 0) results.push_back(all);
        run.engine().save(saves.path());
        run.engine().close();
      });
      EXPECT_EQ(results.back(), results.front());
    }
    std::vector<float> stored(9001 - 131);
    Checkpoint(saves.path())
        .read("tensor", Field::ExpAvg, DType::Float32, std::as_writable_bytes(std::span(stored)),
              131);
    EXPECT_EQ(stored, std::vector(results[0].begin() + 131, results[0].end()));
  }
}

TEST(MomentsOverTime, TakeTheBytesThatTheManualSays) {
  constexpr std::uint64_t kCount = 1 << 20;
  const Scratch scratch;
  const auto bytes_with = [&](MomentType type) {
    const Config config{.optimizer = Tier::Nvme,
                        .device = DeviceKind::Cpu,
                        .nvme_dirs = {scratch.path()},
                        .moments = type};
    return Engine({{"unit", {{"tensor", {kCount}, DType::BFloat16}}}}, config)
        .plan()
        .optimizer_bytes;
  };
  EXPECT_EQ(bytes_with(MomentType::Float32), (TierBytes{{0, 0, 10 * kCount}}));
  EXPECT_EQ(bytes_with(MomentType::BFloat16), (TierBytes{{0, 0, 6 * kCount}}));
  EXPECT_EQ(bytes_with(MomentType::Int8), (TierBytes{{0, kCount / 16, 4 * kCount}}));
}

}  // namespace
}  // namespace overspill::test
