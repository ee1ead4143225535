// The public API, call by call.

#include <cmath>
#include <fstream>

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

class Api : public testing::Test {
 protected:
  Engine make(DType dtype = DType::Float32, detail::Backends backends = {}) {
    for (const char* name : {"a", "b", "c", "d", "e"})
      model_.push_back({name, {{name, {kCount}, dtype}}});
    groups_[0].tensors = trainable_tensors(model_);
    Engine engine = backends.open(model_, config_);
    engine.load_weights(
        [&](TensorId, std::uint64_t, std::span<std::byte> out) { fill(out, dtype, 1); });
    return engine;
  }

  static void fill(std::span<std::byte> out, DType dtype, float value) {
    if (dtype == DType::Float32) {
      std::fill_n(reinterpret_cast<float*>(out.data()), out.size() / 4, value);
    } else {
      std::fill_n(reinterpret_cast<BFloat16*>(out.data()), out.size() / 2, BFloat16::from(value));
    }
  }

  void submit(Engine& engine, std::size_t unit, float value,
              Submission submission = Submission::MoreMayFollow) {
    std::array<float, kCount> memory{};
    fill(std::as_writable_bytes(std::span(memory)), model_[unit].tensors[0].dtype, value);
    const void* gradient = memory.data();
    engine.submit(unit, {&gradient, 1}, {}, submission);
  }

  static float last_of(Engine& engine, std::size_t unit, Field field = Field::Weight) {
    float value = 0;
    engine.read({unit, 0}, field, DType::Float32, std::as_writable_bytes(std::span(&value, 1)),
                kCount - 1);
    return value;
  }

  static constexpr std::size_t kCount = 100;

  Scratch scratch_;
  ModelSpec model_;
  Config config_{.weights = Tier::Nvme,
                 .gradients = Tier::Nvme,
                 .optimizer = Tier::Nvme,
                 .device = DeviceKind::Cpu,
                 .nvme_dirs = {scratch_.path()}};
  std::array<Group, 1> groups_{Group{{}, 0.125, 0.9, 0.999, 1e-8, 0}};
};

TEST_F(Api, DroppedGradientsStayDroppedAndZeroedOnesCount) {
  Engine engine = make();
  for (const std::size_t unit : {0, 1, 2}) submit(engine, unit, 3);
  engine.zero_grad(std::array{TensorId{0, 0}});
  engine.zero_grad(std::array{TensorId{1, 0}}, Reset::Zero);
  engine.gradients(3).get<float>(0)[0] = 5;
  EXPECT_NEAR(engine.step(groups_).grad_norm, 30, 1e-9);
  for (const std::size_t unit : {0, 1, 2, 3}) {
    EXPECT_EQ(engine.step_count({unit, 0}), unit == 1 || unit == 2 ? 1 : 0);
    EXPECT_FLOAT_EQ(last_of(engine, unit), unit == 2 ? 0.875F : 1);
  }
}

TEST_F(Api, AGradientThatComesAfterClippingIsAddedUnclipped) {
  Engine engine = make();
  submit(engine, 0, 4);
  EXPECT_DOUBLE_EQ(engine.clip_grad_norm(10), 40);
  submit(engine, 0, 2);
  EXPECT_NEAR(engine.clip_grad_norm(INFINITY), 30, 1e-4);
}

TEST_F(Api, SmallStepsMoveTheMasterOfABf16Weight) {
  Engine engine = make(DType::BFloat16);
  groups_[0].lr = 1e-6;
  for (int step = 0; step < 100; ++step) {
    submit(engine, 0, 1);
    engine.step(groups_);
  }
  EXPECT_NEAR(last_of(engine, 0), 1 - 1e-4, 3e-6);
  EXPECT_EQ(static_cast<float>(engine.fetch(0).get<BFloat16>(0)[0]), 1);
}

TEST_F(Api, SmallBf16GradientsAllCountInFp32) {
  config_.gradient_dtype = Precision::Float32;
  Engine engine = make(DType::BFloat16);
  submit(engine, 0, 1024);
  for (int i = 0; i < 256; ++i) submit(engine, 0, 1);
  EXPECT_NEAR(engine.clip_grad_norm(1), 12800, 1e-2);
}

TEST_F(Api, AWriteComesAfterThePendingUpdateAndBeforeTheNext) {
  Engine engine = make();
  submit(engine, 4, 1);
  engine.step(groups_);
  const std::vector<float> values(kCount, 5);
  engine.write({4, 0}, std::as_bytes(std::span(values)));
  EXPECT_EQ(engine.fetch(4).get<float>(0)[7], 5);
  submit(engine, 4, 1);
  engine.step(groups_);
  EXPECT_FLOAT_EQ(last_of(engine, 4), 4.875F);
}

TEST_F(Api, TheTenthSkippedStepInARowThrows) {
  Engine engine = make();
  for (int step = 0; step < 9; ++step) {
    submit(engine, 0, NAN);
    EXPECT_TRUE(engine.step(groups_).skipped);
  }
  submit(engine, 0, NAN);
  EXPECT_TRUE(throws<NonFiniteError>([&] { engine.step(groups_); }, {"10 steps in a row"}));
  EXPECT_EQ(last_of(engine, 0), 1);
}

TEST_F(Api, AnInfinityInsideBackwardNeverReachesTheState) {
  Engine engine = make();
  engine.begin_step(groups_);
  submit(engine, 1, 1, Submission::Last);
  submit(engine, 0, INFINITY, Submission::Last);
  EXPECT_TRUE(throws<NonFiniteError>([&] { engine.finish_step(); }, {"partial", "'a'"}));
  EXPECT_EQ(last_of(engine, 0), 1);
  EXPECT_EQ(last_of(engine, 0, Field::ExpAvgSq), 0);
  EXPECT_EQ(engine.step_count({0, 0}), 0);
  EXPECT_FLOAT_EQ(last_of(engine, 1), 0.875F);
}

TEST_F(Api, AnUpdatedUnitTakesNoMoreGradientsAndKeepsItsAbandonedStep) {
  Engine engine = make();
  engine.begin_step(groups_);
  submit(engine, 1, 1, Submission::Last);
  EXPECT_TRUE(throws<UsageError>([&] { submit(engine, 1, 1); }, {"'b'", "after its update"}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.fetch(1); }, {"'b'", "old weights"}));
  submit(engine, 2, INFINITY, Submission::Last);
  submit(engine, 3, 1);
  engine.abandon_step();
  engine.save(scratch_.path() / "saved");
  submit(engine, 0, 1);
  engine.step(groups_);
  for (const std::size_t unit : {0, 1, 2, 3}) {
    EXPECT_EQ(engine.step_count({unit, 0}), unit < 2 ? 1 : 0);
    EXPECT_FLOAT_EQ(last_of(engine, unit), unit < 2 ? 0.875F : 1);
  }
}

TEST_F(Api, AGradientThatIsZeroedAfterItsStepTakesTheNextOnes) {
  Engine engine = make();
  for (const std::size_t unit : {0, 1}) submit(engine, unit, 1);
  engine.step(groups_);
  engine.zero_grad(std::array{TensorId{1, 0}});
  for (int step = 0; step < 2; ++step) {
    engine.zero_grad(groups_[0].tensors, Reset::Zero);
    EXPECT_EQ(engine.step(groups_).grad_norm, 0);
  }
  for (const std::size_t unit : {0, 1, 2}) {
    EXPECT_EQ(engine.gradient_is_defined({unit, 0}), unit == 0);
    EXPECT_EQ(engine.step_count({unit, 0}), (std::array{3, 1, 0}[unit]));
  }
  EXPECT_FLOAT_EQ(last_of(engine, 0, Field::ExpAvg), 0.1F * 0.9F * 0.9F);
}

TEST_F(Api, AResetOptimizerStartsFromZeroAndKeepsTheMaster) {
  Engine engine = make(DType::BFloat16);
  groups_[0].lr = 1e-4;
  for (const std::size_t unit : {0, 1}) submit(engine, unit, 1000);
  engine.step(groups_);
  engine.reset_optimizer(std::array{TensorId{0, 0}});
  EXPECT_EQ(last_of(engine, 0, Field::ExpAvgSq), 0);
  EXPECT_EQ(engine.step_count({0, 0}), 0);
  EXPECT_FLOAT_EQ(last_of(engine, 1, Field::ExpAvg), 100);
  submit(engine, 0, 1);
  engine.step(groups_);
  EXPECT_NEAR(last_of(engine, 0), 1 - 2e-4, 2e-7);
}

TEST_F(Api, WeightsThatAreWrittenBackKeepTheirMastersAndOthersLoseThem) {
  Engine engine = make(DType::BFloat16);
  groups_[0].lr = 1e-4;
  for (const std::size_t unit : {0, 1}) submit(engine, unit, 1);
  engine.step(groups_);
  const float master = last_of(engine, 0);
  ASSERT_LT(master, 1);
  const auto write = [&](std::size_t unit, float value) {
    const std::vector values(kCount, BFloat16::from(value));
    engine.write({unit, 0}, std::as_bytes(std::span(values)));
  };
  for (const std::size_t unit : {0, 1}) write(unit, 2);
  EXPECT_EQ(last_of(engine, 0), 2);
  write(0, 1);
  EXPECT_EQ(last_of(engine, 0), master);

  for (const std::size_t unit : {0, 1}) submit(engine, unit, 1);
  engine.step(groups_);
  EXPECT_NEAR(last_of(engine, 0), 1 - 2e-4, 2e-7);
  EXPECT_NEAR(last_of(engine, 1), 2 - 1e-4, 2e-7);
}

TEST_F(Api, MisuseIsRefusedAndChangesNothing) {
  Engine engine = make();
  EXPECT_TRUE(throws<ConfigError>([&] { engine.fetch(5); }, {"no unit 5"}));
  std::vector<Weights> held;
  for (std::size_t unit = 0; unit < engine.plan().weight_leases; ++unit)
    held.push_back(engine.fetch(unit));
  EXPECT_TRUE(throws<UsageError>([&] { engine.fetch(4); }, {"on lease"}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.step(groups_); }, {"Give back every lease"}));
  EXPECT_TRUE(throws<UsageError>([&] { held[0].get<BFloat16>(0); }, {"is fp32, not bf16"}));
  held.clear();
  EXPECT_TRUE(throws<ConfigError>([&] { engine.step(std::array{Group{.beta2 = 1}}); }, {"beta2"}));
  EXPECT_TRUE(throws<ConfigError>([&] { engine.step(std::array{Group{.eps = 1e-30}}); }, {"eps"}));
  const Weights outlives = engine.fetch(4);
  EXPECT_EQ(outlives.get<float>(0)[0], 1);
  engine.close();
  EXPECT_TRUE(throws<UsageError>([&] { engine.fetch(0); }, {"closed"}));
}

TEST_F(Api, ACallFromACallbackIsRefusedAndHarmsNothing) {
  Engine engine = make();
  engine.start_trace();
  int calls = 0;
  engine.save(scratch_.path() / "saved", {}, [&](auto, auto) {
    for (const std::function<void()>& call : std::initializer_list<std::function<void()>>{
             [&] { engine.stop_trace(scratch_.path() / "trace"); }, [&] { engine.abandon_step(); },
             [&] { engine.stats(); }, [&] { engine.fetch(0); }, [&] { engine.close(); },
             [&] { engine.abort("enough"); }}) {
      EXPECT_TRUE(throws<UsageError>(call, {"callback"}));
    }
    ++calls;
  });
  EXPECT_GT(calls, 0);
  EXPECT_NO_THROW(engine.stop_trace(scratch_.path() / "trace"));
}

TEST_F(Api, ExportedWeightsLoadAgainInEitherDtype) {
  Engine engine = make();
  submit(engine, 2, 1);
  engine.step(groups_);
  engine.export_weights(scratch_.path() / "out", DType::BFloat16);
  Engine second(model_, config_);
  second.load_weights(scratch_.path() / "out");
  EXPECT_EQ(last_of(second, 2), 0.875F);

  model_[1].tensors[0].shape = {10, 10};
  const auto load = [&] { Engine(model_, config_).load_weights(scratch_.path() / "out"); };
  EXPECT_TRUE(throws<CheckpointError>(load, {"'b'", "[10, 10]"}));
  std::filesystem::resize_file(scratch_.path() / "out/model.safetensors", 500);
  EXPECT_TRUE(throws<CheckpointError>(load, {"model.safetensors"}));
}

TEST_F(Api, AFailedDriveIsThrownByEveryLaterCall) {
  std::atomic<bool> broken = false;
  Engine engine =
      make(DType::Float32, {.wrap_queue = with_fault([&](nvme::IoRequest& request, auto) {
                              if (broken) report_instead(request, -ENOSPC);
                              return true;
                            })});
  broken = true;
  submit(engine, 0, 1);
  EXPECT_TRUE(throws<IoError>([&] { engine.synchronize(); }, {"No space left"}));
  broken = false;
  EXPECT_TRUE(throws<IoError>([&] { engine.fetch(1); }, {"No space left"}));
}

TEST_F(Api, ADriveThatNeverAnswersTimesOut) {
  config_.timeout = 1;
  std::atomic<bool> silent = false;
  std::mutex mutex;
  std::vector<nvme::IoRequest> held;
  Engine engine =
      make(DType::Float32, {.wrap_queue = with_fault([&](nvme::IoRequest& request, auto) {
                              const std::lock_guard lock(mutex);
                              if (silent) held.push_back(request);
                              return !silent;
                            })});
  silent = true;
  EXPECT_TRUE(throws<TimeoutError>([&] { engine.fetch(0); }, {"1 s", "a drive in nvme_dirs"}));
  const std::lock_guard lock(mutex);
  for (const nvme::IoRequest& request : held) request.done(-EIO);
}

TEST_F(Api, AnInterruptEndsTheWaitForASilentDriveAndNoLaterCall) {
  std::atomic<bool> silent = false;
  std::mutex mutex;
  std::vector<nvme::IoRequest> held;
  Engine engine =
      make(DType::Float32, {.wrap_queue = with_fault([&](nvme::IoRequest& request, auto) {
                              const std::lock_guard lock(mutex);
                              if (silent) held.push_back(request);
                              return !silent;
                            })});
  interrupt();
  EXPECT_EQ(last_of(engine, 0), 1);
  silent = true;
  const KeepsInterrupting ctrl_c;
  EXPECT_TRUE(throws<InterruptedError>([&] { engine.fetch(0); }, {"interrupted"}));
  const std::lock_guard lock(mutex);
  for (const nvme::IoRequest& request : held) request.done(-EIO);
}

// Needs 9 GB of memory and 26 GB of disk. `scripts/test slow` runs it.
TEST_F(Api, DISABLED_ATensorOfMoreThanTwoBillionElementsIsUpdatedToItsEnd) {
  constexpr std::uint64_t kHuge = (std::uint64_t{1} << 31) + 17;
  config_.weights = Tier::Device;
  config_.device_memory = 9'000'000'000;
  Engine engine({{"huge", {{"huge", {kHuge}, DType::BFloat16}}}}, config_);
  engine.load_weights([](TensorId, std::uint64_t, auto out) { fill(out, DType::BFloat16, 1); });
  groups_[0].tensors = {{0, 0}};
  engine.begin_step(groups_);
  Gradients gradients = engine.gradients(0);
  const std::span<BFloat16> values = gradients.get<BFloat16>(0);
  std::fill(values.begin(), values.end(), BFloat16::from(1));
  values.back() = BFloat16::from(-1);
  engine.submit(std::move(gradients), Submission::Last);
  EXPECT_NEAR(engine.finish_step().grad_norm, std::sqrt(kHuge), 1e-3);
  std::array<float, 2> last{};
  engine.read({0, 0}, Field::Weight, DType::Float32, std::as_writable_bytes(std::span(last)),
              kHuge - 2);
  EXPECT_NEAR(last[0], 0.875, 1e-6);
  EXPECT_NEAR(last[1], 1.125, 1e-6);
}

TEST(Device, CudaWithoutAGpuSaysWhy) {
  if (why_unavailable(Kind::Gpu).empty()) GTEST_SKIP() << "This machine has a GPU.";
  const ModelSpec model{{"unit", {{"tensor", {4}}}}};
  EXPECT_TRUE(throws<ConfigError>([&] { Engine(model, {.device = DeviceKind::Cuda}); },
                                  {why_unavailable(Kind::Gpu), "device=cpu"}));
  EXPECT_EQ(Engine(model, {}).plan().device, "cpu");
}

TEST_F(Api, GradientsAreReadOnlyBetweenBackwardAndStep) {
  Engine engine = make();
  const auto expect_refusal = [&](const char* phrase) {
    EXPECT_TRUE(throws<UsageError>([&] { last_of(engine, 0, Field::Gradient); }, {phrase}));
    EXPECT_TRUE(throws<UsageError>([&] { engine.grad_norms(); }, {phrase}));
  };
  expect_refusal("after backward");
  submit(engine, 0, 3);
  EXPECT_EQ(last_of(engine, 0, Field::Gradient), 3);
  EXPECT_EQ(last_of(engine, 1, Field::Gradient), 0);
  EXPECT_EQ(engine.grad_norms()[0][0], 30);
  {
    const Gradients open = engine.gradients(1);
    expect_refusal("Submit or drop");
  }
  engine.zero_grad(groups_[0].tensors, Reset::Zero);
  EXPECT_EQ(last_of(engine, 0, Field::Gradient), 0);
  engine.zero_grad();
  expect_refusal("after backward");

  // A tensor that is in no group keeps its gradient, which must not hide that the rest are gone.
  submit(engine, 0, 3);
  submit(engine, 4, 2);
  groups_[0].tensors.pop_back();
  engine.step(groups_);
  expect_refusal("before step");
  EXPECT_EQ(last_of(engine, 4, Field::Gradient), 2);

  engine.zero_grad();
  engine.save(scratch_.path() / "saved");
  const Checkpoint saved(scratch_.path() / "saved");
  EXPECT_TRUE(throws<ConfigError>([&] { saved.read("a", Field::Gradient, DType::Float32, {}); }));
  engine.begin_step(groups_);
  expect_refusal("inside backward");
}

TEST(Pinning, ReportsItsProgressAndMayBeCutShort) {
  const ModelSpec model{{"unit", {{"tensor", {10'000'000}}}}};
  Config config{.optimizer = Tier::Host, .device = DeviceKind::Cpu};
  std::vector<std::pair<std::uint64_t, std::uint64_t>> reports;
  config.on_pinning = [&](auto done, auto total) { reports.emplace_back(done, total); };
  const std::uint64_t bytes = Engine(model, config).plan().total_bytes[Tier::Host];
  ASSERT_GT(reports.size(), 1);
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), std::pair(bytes, bytes));
  config.on_pinning = [](auto...) { throw std::runtime_error("enough"); };
  EXPECT_TRUE(throws<std::runtime_error>([&] { Engine(model, config); }, {"enough"}));
}

}  // namespace
}  // namespace overspill::test
