// Whole jobs on one rank.

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

constexpr std::array kDTypes{DType::Float32, DType::BFloat16};

void place(Job& job, int placement) {
  job.config.weights = kTiers.at(placement % 3);
  job.config.gradients = kTiers.at(placement / 3 % 3);
  job.config.optimizer = kTiers.at(placement / 9 % 3);
}

constexpr int kAllOnNvme = 26;

class Training : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override { SKIP_UNLESS_AVAILABLE(GetParam(), 1); }

  Job job_{.kind = GetParam()};
};

TEST_P(Training, EveryPlacementAndTimingGivesTheSameResult) {
  for (const DType dtype : kDTypes) {
    job_.model = toy_model(dtype);
    const Outcome expected = reference(job_);
    const Outcome on_the_cpu = train({.model = job_.model});
    for (int variant = 0; variant < 54; ++variant) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << " variant " << variant);
      place(job_, variant);
      job_.in_backward = variant >= 27;
      job_.seed = variant;
      const Outcome outcome = train(job_);
      ASSERT_TRUE(matches(outcome, expected, dtype == DType::Float32 ? 1e-5 : 1e-3));
      ASSERT_TRUE(same_bits(outcome, on_the_cpu));
      ASSERT_EQ(outcome.stats.back().updates_in_backward, job_.in_backward ? 12 : 0);
    }
  }
}

TEST_P(Training, AccumulatesAndClipsWithTiedAndUnusedTensors) {
  job_.micro_batches = 3;
  job_.path = [](Sample) { return std::vector<std::size_t>{0, 1, 2, 2, 3, 0}; };
  job_.unused = [](Sample sample, TensorId id) {
    return id == TensorId{1, 3} || (id == TensorId{2, 1} && sample.step == 1) ||
           (id == TensorId{1, 0} && sample.micro_batch != 1);
  };
  for (const double max_norm : {0.0, 1.0, 1e6}) {
    job_.max_norm = max_norm;
    job_.in_backward = max_norm == 0;
    for (const int placement : {0, 9, 13, kAllOnNvme}) {
      place(job_, placement);
      EXPECT_TRUE(matches(train(job_), reference(job_), 1e-5)) << max_norm << " " << placement;
    }
  }
}

TEST_P(Training, SkipsAStepWhoseGradientIsNotFinite) {
  job_.micro_batches = 2;
  job_.max_norm = 1;
  job_.infinite = [](Sample sample, TensorId id) {
    return sample.step == 1 && sample.micro_batch == 0 && id.unit == 0;
  };
  place(job_, kAllOnNvme);
  const Outcome outcome = train(job_);
  EXPECT_TRUE(matches(outcome, reference(job_), 1e-5));
  EXPECT_EQ(outcome.stats.back().skipped_steps, 1);
}

INSTANTIATE_TEST_SUITE_P(On, Training, kEveryKind, kind_name);

TEST(Races, TwentySeedsWithASlowDiskGiveTheSameBits) {
  Job job{.model = toy_model(DType::BFloat16), .micro_batches = 2};
  const Outcome expected = train(job);
  job.kind = Kind::Hostile;
  for (unsigned seed = 0; seed < 20; ++seed) {
    place(job, seed % 2 == 0 ? kAllOnNvme : static_cast<int>(seed * 5));
    job.seed = seed;
    job.in_backward = seed % 3 == 0;
    job.backends.tuning.smallest_pools = seed % 4 < 2;
    job.backends.wrap_queue = with_fault(slow_disk(seed));
    ASSERT_TRUE(same_bits(train(job), expected)) << seed;
  }
}

TEST(Tuning, TilesThreadsQueuesAndSplitPlanesChangeNoBit) {
  Job job{.model = toy_model(DType::BFloat16), .micro_batches = 2, .max_norm = 1};
  const Outcome expected = train(job);
  place(job, kAllOnNvme);
  for (const int threads : {1, 3}) {
    job.backends = {.tuning = {.tile_elements = threads == 1 ? 0U : 32768U}, .threads = threads};
    job.config.io = threads == 1 ? IoBackend::Threads : IoBackend::Auto;
    job.on_own_thread = threads == 1;
    EXPECT_TRUE(same_bits(train(job), expected));
  }
  job.backends = {};
  job.config = {.device_memory = 480'000, .host_memory = 800'000};
  const Outcome split = train(job);
  EXPECT_TRUE(same_bits(split, expected));
  for (const Tier tier : kTiers)
    EXPECT_GT(split.plan.state_bytes(tier), 0) << split.plan.describe();
}

TEST(Sizes, ThousandsOfTinyTensorsAndOneLargerThanAllStaging) {
  Job job{.model = {{"tiny", {}}, {"large", {{"large", {1'100'001}, DType::BFloat16}}}},
          .steps = 2};
  for (std::size_t i = 0; i < 5000; ++i)
    job.model[0].tensors.push_back({std::to_string(i), {i % 3 + 1}});
  job.on_own_thread = true;
  const Outcome expected = train(job);
  place(job, kAllOnNvme);
  job.backends.tuning.smallest_pools = true;
  const Outcome outcome = train(job);
  EXPECT_LT(outcome.plan.total_bytes[Tier::Host], 1'100'001);
  EXPECT_TRUE(same_bits(outcome, expected));
}

TEST(Sizes, TheLargeTilesOfAJobWithoutDrivesChangeNoBit) {
  Job job{.model = {{"large", {{"large", {4'300'001}, DType::BFloat16}}}}, .steps = 1};
  job.micro_batches = 2;
  job.on_own_thread = true;
  const Outcome expected = train(job);
  job.config = {.gradients = Tier::Host, .optimizer = Tier::Host};
  job.backends.tuning = {};
  EXPECT_TRUE(same_bits(train(job), expected));
}

TEST(Traffic, NvmeBytesAreTheFloor) {
  constexpr std::uint64_t kUnits = 64;
  constexpr std::uint64_t kElements = 2048;
  struct Row {
    DType dtype;
    Tier weights, optimizer;
    double read, written;
  };
  for (const Row& row : {Row{DType::BFloat16, Tier::Nvme, Tier::Host, 4, 2},
                         Row{DType::BFloat16, Tier::Device, Tier::Nvme, 10, 10},
                         Row{DType::BFloat16, Tier::Nvme, Tier::Nvme, 14, 12},
                         Row{DType::Float32, Tier::Nvme, Tier::Nvme, 16, 12}}) {
    for (const bool in_backward : {false, true}) {
      Job job{.model = {}, .steps = 4, .in_backward = in_backward};
      for (std::size_t i = 0; i < kUnits; ++i) {
        job.model.push_back({"unit", {{std::to_string(i), {kElements}, row.dtype}}});
      }
      job.config = {.weights = row.weights,
                    .gradients = in_backward ? Tier::Nvme : Tier::Host,
                    .optimizer = row.optimizer,
                    .write_moments = WriteMoments::Forward};
      const std::vector<Stats> stats = train(job).stats;
      --job.steps;
      const std::vector<Stats> fewer = train(job).stats;
      const auto per_parameter = [&](std::uint64_t Stats::*counter) {
        return static_cast<double>(stats.back().*counter - fewer.back().*counter) / kUnits /
               kElements;
      };
      // The last few units are still in their slots when backward starts.
      EXPECT_LE(per_parameter(&Stats::nvme_read_bytes), row.read);
      EXPECT_GE(per_parameter(&Stats::nvme_read_bytes), row.read * 0.95);
      EXPECT_EQ(per_parameter(&Stats::nvme_written_bytes), row.written);
    }
  }
}

/// Leaves out the waits that the engine puts on one stream.
class Forgetful final : public offload::Device {
 public:
  Forgetful(std::shared_ptr<Device> real, std::size_t victim)
      : real_(std::move(real)), victim_(victim) {}

  void wait(Stream stream, const offload::EventPtr& event) override {
    const auto place = std::find(own_.begin(), own_.end(), stream.handle) - own_.begin();
    if (static_cast<std::size_t>(place) != victim_) real_->wait(stream, event);
  }
  Stream create_stream() override { return {own_.emplace_back(real_->create_stream().handle)}; }

  offload::DeviceInfo info() override { return real_->info(); }
  std::span<std::byte> allocate(std::size_t bytes) override { return real_->allocate(bytes); }
  void deallocate(std::span<std::byte> memory) noexcept override { real_->deallocate(memory); }
  void pin(std::span<std::byte>, const Progress&) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  void destroy_stream(Stream stream) noexcept override { real_->destroy_stream(stream); }
  bool is_immediate(Stream stream) const override { return real_->is_immediate(stream); }
  offload::EventPtr record(Stream stream) override { return real_->record(stream); }
  void copy(Stream stream, offload::CopyKind kind, void* to, const void* from,
            std::size_t bytes) override {
    real_->copy(stream, kind, to, from, bytes);
  }
  void launch(Stream stream, const char* label, std::function<void(void*)> work) override {
    real_->launch(stream, label, std::move(work));
  }
  void pause(Stream, std::chrono::microseconds) override {}
  void discard(Stream stream, std::span<std::byte> memory) override {
    real_->discard(stream, memory);
  }

 private:
  std::shared_ptr<Device> real_;
  std::size_t victim_;
  std::vector<void*> own_;
};

TEST(HostileDevice, CatchesAWaitThatWasLeftOut) {
  Job job{.steps = 4, .micro_batches = 2, .kind = Kind::Hostile};
  place(job, 13);
  job.backends.tuning.smallest_pools = true;
  const Outcome expected = train(job);
  // The engine's streams in the order that it makes them, and then the trainer's.
  for (const auto& [name, victim] :
       {std::pair{"up", 0}, {"down", 1}, {"compute", 2}, {"trainer", 4}}) {
    job.wrap_device = [victim = victim](auto real) {
      return std::make_shared<Forgetful>(real, victim);
    };
    job.config.gradients = victim == 2 ? Tier::Device : Tier::Host;
    bool caught = false;
    for (job.seed = 0; job.seed < 20 && !caught; ++job.seed)
      caught = !same_bits(train(job), expected);
    EXPECT_TRUE(caught) << name;
  }
}

TEST(Comparison, FailsOnAnErrorOfOnePercentInTheGradient) {
  const Job job;
  Outcome wrong = reference(job);
  for (float& value : wrong.exp_avg) value *= 1.01F;
  EXPECT_FALSE(matches(wrong, reference(job), 1e-3));
}

}  // namespace
}  // namespace overspill::test
