// The stall report, and predictions.

#include <fstream>
#include <numeric>

#include "src/plan/planner.h"
#include "src/plan/replay.h"
#include "src/probe/checks.h"
#include "src/trace/diagnosis.h"
#include "src/trace/journal.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

constexpr std::uint64_t kUnit = 1 << 18;  // Five milliseconds on this link.

/// A job on the virtual clock.
struct TimedJob {
  double forward_seconds = 0;  ///< Of the whole model. Backward takes twice as long.
  std::vector<std::uint64_t> units = std::vector<std::uint64_t>(8, kUnit);
  Config config{.weights = Tier::Host,
                .optimizer = Tier::Host,
                .update = UpdateOn::Host,
                .write_moments = WriteMoments::Forward};
  double link = 100e6;
  bool synchronises = false;  ///< With its stream after each unit.
};

Report report_on(const TimedJob& job, double assumed_link, bool waits) {
  const Machine machine{.gpus = 1,
                        .device_tflops = 1,
                        .pcie_bandwidth = job.link,
                        .host_bandwidth = 40e9,
                        .adam_parameters_per_second = 1e9};
  const double all = std::accumulate(job.units.begin(), job.units.end(), 0.0);
  ModelSpec model;
  Workload workload;
  for (const std::uint64_t count : job.units) {
    const double flops = job.forward_seconds * 1e12 * static_cast<double>(count) / all;
    workload.calls.push_back({model.size(), flops, 2 * flops});
    model.push_back({"unit", {{std::to_string(model.size()), {count}, DType::BFloat16}}});
  }
  const detail::Layout layout(model, 1);
  const offload::Budget budget{{{1 << 30, 1 << 30, 0}}};
  const detail::Problem problem{layout, job.config, budget, 0, {.tile_elements = kUnit}};
  const detail::Outlook outlook{machine, workload};
  const detail::Planned planned = make_plan(problem, outlook);
  detail::Replay replay(problem, planned.attempt, outlook, 10'000);
  detail::VirtualClock& clock = replay.clock();
  detail::Journal journal;
  for (int step = 0; step < 3; ++step) {
    replay.step([&] {
      if (job.synchronises) clock.await_compute();
    });
    journal.note_step(clock.activity());
    if (!waits) continue;
    const double start = clock.activity().seconds;
    replay.synchronize();
    journal.note_forced_wait(clock.activity().seconds - start);
  }
  return make_report(journal.window(), layout, planned.map, planned.plan,
                     Machine{.pcie_bandwidth = assumed_link});
}

using Kinds = std::vector<std::string>;

Kinds diagnose(const TimedJob& job, double assumed_link = 100e6, bool waits = false) {
  const Report report = report_on(job, assumed_link, waits);
  Kinds kinds;
  for (const Diagnosis& diagnosis : report.diagnoses) {
    kinds.push_back(diagnosis.kind);
    EXPECT_NE(report.describe().find(diagnosis.text), std::string::npos);
  }
  return kinds;
}

TEST(Diagnosis, AHealthyRunGetsNone) {
  EXPECT_EQ(diagnose({0.4}), Kinds{});
}

TEST(Diagnosis, UnitsTooSmallToHideAFetch) {
  TimedJob job{0.004};
  job.link = 25e6;
  EXPECT_EQ(diagnose(job, job.link), Kinds{"small units"});
}

TEST(Diagnosis, ALinkSlowerThanAssumed) {
  TimedJob job{0.02};
  job.link = 25e6;
  const Kinds kinds = diagnose(job, 1e9);
  EXPECT_EQ(std::set(kinds.begin(), kinds.end()), std::set<std::string>{"slow link"});
}

TEST(Diagnosis, OneGiantUnitOrHundredsOfTinyOnes) {
  TimedJob job{0.05};
  job.units = {2048, 16 * kUnit, 2048};
  EXPECT_EQ(diagnose(job), Kinds{"bad wrapping"});
  job.units.assign(200, 2048);
  job.forward_seconds = 0.3;
  EXPECT_EQ(diagnose(job), Kinds{"bad wrapping"});
}

TEST(Diagnosis, ATrainerThatForcesSynchronisation) {
  TimedJob job{0.2};
  job.synchronises = true;
  job.config.optimizer = job.config.weights = Tier::Device;
  EXPECT_EQ(diagnose(job), Kinds{"forced synchronisation"});
  job = {0.08};
  job.config.weights = Tier::Device;
  EXPECT_EQ(diagnose(job, job.link, true), Kinds{"forced synchronisation"});
}

/// Forty blocks of 100 M parameters, whose forward pass takes a second for 125,000 tokens.
class Prediction : public testing::Test {
 protected:
  Prediction() {
    for (int i = 0; i < 40; ++i) {
      model_.push_back({"block", {{std::to_string(i), {100'000'000}, DType::BFloat16}}});
    }
  }

  Forecast predict(std::uint64_t tokens, bool clips, int accumulate = 1) const {
    Workload workload = Workload::dense(model_, tokens);
    workload.clips = clips;
    workload.accumulate = accumulate;
    return forecast(model_, config_, machine_, 8, workload);
  }

  ModelSpec model_;
  Config config_{.stage = 3,
                 .optimizer = Tier::Host,
                 .update = UpdateOn::Host,
                 .write_moments = WriteMoments::Forward};
  Machine machine_ = Machine::from_json(R"({"GPUs": 8, "device_memory": "80GB",
      "device_tflops": 1000, "device_bandwidth": "1000TB/s", "pcie_bandwidth": "1TB/s",
      "fabric_bandwidth": 1e13, "host_memory": "1 TiB", "host_bandwidth": "100TB/s",
      "adam_parameters_per_second": "1e12", "nvme_capacity": "1TB", "nvme_read": "10GB/s",
      "nvme_write": "5GB/s"})");
};

TEST_F(Prediction, IsComputeAloneWhenAllElseIsFast) {
  const Forecast step = predict(125'000, true, 7);
  EXPECT_NEAR(step.compute_seconds, 28, 1e-6);
  EXPECT_NEAR(step.step_seconds, 28, 0.05);
  EXPECT_EQ(step.bottleneck, "compute");
}

TEST_F(Prediction, HidesMoreOfTheUpdateInsideBackwardThanUnderForward) {
  machine_.adam_parameters_per_second = 1.08 * 2e9;  // In a step, Adam is 8% slower than alone.
  const Forecast clipped = predict(125'000, true);
  EXPECT_NEAR(clipped.step_seconds, 2 + 3, 0.1);
  EXPECT_EQ(clipped.bottleneck, "update");
  // Nothing can hide the update of the first unit.
  EXPECT_NEAR(predict(125'000, false).step_seconds, 4 + 2.0 / 40, 0.1);
}

TEST_F(Prediction, APrefetchThatWaitsForItsSlotDoesNotHoldUpEarlierCopies) {
  config_.weights = Tier::Nvme;
  machine_.nvme_read = machine_.nvme_write = 25e9;
  const Forecast step = predict(125'000, true);
  EXPECT_LT(step.step_seconds, 1.02 * step.compute_seconds);
}

TEST_F(Prediction, DrivesShareTheirTimeBetweenReadsAndWrites) {
  config_.weights = config_.optimizer = Tier::Nvme;
  const Forecast step = predict(1, false);
  EXPECT_NEAR(step.nvme_read_bytes / 4e9, 14, 0.3);
  EXPECT_NEAR(step.nvme_written_bytes / 4e9, 12, 0.1);
  EXPECT_NEAR(step.step_seconds, (5.6 + 9.6) / 0.95, 0.3) << "mixing them costs 5%";
  EXPECT_EQ(step.bottleneck, "disk");
}

TEST_F(Prediction, LanesContendForTheHostsMemoryAndWaitForTheFabric) {
  machine_.host_bandwidth = 10e9;  // Adam's 26 bytes, 2 down and 2 up.
  EXPECT_NEAR(predict(1, false).step_seconds, 4e9 * 32 / 10e9, 1);
  machine_.host_bandwidth = 1e14;
  machine_.fabric_bandwidth = 7e9;
  EXPECT_NEAR(predict(1, true).step_seconds, 3, 0.15);
  EXPECT_EQ(predict(1, true).bottleneck, "collectives");
}

TEST_F(Prediction, BothDirectionsShareALinksDuplexLimit) {
  config_.update = UpdateOn::Device;
  machine_.pcie_bandwidth = 1e9;  // Each of the eight moves 10 bytes up and 10 down.
  EXPECT_NEAR(predict(1, true).step_seconds, 5, 0.2);
  machine_.pcie_duplex_bandwidth = 1.25e9;
  EXPECT_NEAR(predict(1, true).step_seconds, 8, 0.2);
}

TEST_F(Prediction, ASecondPassTakesTheMomentsOutOfTheForwardPass) {
  config_.update = UpdateOn::Device;
  machine_.host_bandwidth = 48e9;  // One second for 12 bytes of each parameter.
  EXPECT_NEAR(predict(125'000, true).step_seconds, 20.0 / 12 + 3, 0.1);
  config_.write_moments = WriteMoments::Backward;
  EXPECT_NEAR(predict(125'000, true).step_seconds, 1 + 3, 0.1);
}

TEST_F(Prediction, LatencyAndTheTrainersThreadTakeTime) {
  config_.weights = Tier::Nvme;
  machine_.nvme_read = machine_.nvme_write = 1e13;
  const double quick = predict(1, true).step_seconds;
  machine_.nvme_latency = 0.01;  // A fetch is 12 tiles, and eight are in flight.
  EXPECT_GT(predict(1, true).step_seconds, quick + 36 * 12 / 8.0 * 0.01 * 0.9);

  Workload workload = Workload::dense(model_, 1);
  workload.seconds_per_fetch = 0.1;
  EXPECT_NEAR(forecast(model_, {.stage = 3}, machine_, 8, workload).step_seconds, 8, 0.1);
}

TEST_F(Prediction, MomentsThatOutlastAStepDelayTheNext) {
  config_.optimizer = Tier::Nvme;
  config_.write_moments = WriteMoments::Backward;
  for (const int accumulate : {2, 9}) {
    const Forecast step = predict(30'000, true, accumulate);
    EXPECT_NEAR(step.nvme_read_bytes / 4e9, 18, 2.1);
    EXPECT_GE(step.step_seconds, 4 * (18 / 10.0 + 10 / 5.0) * 0.99);
  }
}

TEST_F(Prediction, CollectivesAndUpdatesOnTheDeviceSlowTheTrainer) {
  config_ = {.stage = 3};
  machine_.fabric_bandwidth = 350e9;  // Three collectives send 7 GB each, in 0.06 s.
  machine_.pcie_bandwidth = machine_.pcie_duplex_bandwidth = 100e9;
  const Forecast shared = predict(125'000, false);
  EXPECT_GT(shared.step_seconds, shared.compute_seconds + 0.3 * 0.06 * 0.9);
  machine_.device_bandwidth = 26e9;  // The update of a shard takes half a second.
  EXPECT_GT(predict(125'000, false).step_seconds, shared.step_seconds + 0.5);
}

TEST_F(Prediction, WithoutNvLinkCollectivesCrossTheHostsMemory) {
  config_ = {.stage = 3};
  machine_.host_bandwidth = 112e9;  // Eight ranks write and read 7 GB in a second.
  EXPECT_LT(predict(1, true).step_seconds, 0.1);
  machine_.fabric_bandwidth = machine_.pcie_bandwidth;
  EXPECT_NEAR(predict(1, true).step_seconds, 3, 0.2);
}

TEST_F(Prediction, LockstepFetchesEachWeightTwiceInAStep) {
  config_.weights = Tier::Nvme;
  const Forecast together = predict(25'000, true, 8);
  config_.lockstep = 1;
  const Forecast in_order = predict(25'000, true, 8);
  EXPECT_EQ(together.plan.lockstep, 8);
  EXPECT_NEAR(together.nvme_read_bytes / 4e9, 4, 0.4);
  EXPECT_NEAR(in_order.nvme_read_bytes / 4e9, 8 * 4, 8 * 0.4);
  EXPECT_LT(together.step_seconds, 0.6 * in_order.step_seconds);
}

TEST_F(Prediction, LockstepStaysOffWhereNothingIsGained) {
  EXPECT_EQ(predict(125'000, true, 8).plan.lockstep, 1);
  config_ = {.weights = Tier::Nvme, .accumulate = 8};
  EXPECT_EQ(plan_for(model_, config_, machine_, 8).lockstep, 1) << "a group's size is unknown";
  config_.tokens = 4096;
  EXPECT_EQ(plan_for(model_, config_, machine_, 8).lockstep, 8);
}

TEST_F(Prediction, AGroupIsAsLargeAsItsActivationsHaveRoomFor) {
  config_.weights = Tier::Nvme;
  config_.activations = Tier::Device;
  Workload workload = Workload::dense(model_, 1000);
  workload.accumulate = 12;
  workload.working_bytes = 10'000'000'000;
  for (UnitCall& call : workload.calls) call.kept_bytes = 350'000'000;
  const Plan plan = forecast(model_, config_, machine_, 8, workload).plan;
  EXPECT_EQ(plan.lockstep, 4);
  EXPECT_EQ(plan.kept_activation_bytes[Tier::Device], 4 * 14'000'000'000);
  workload.waiting_bytes = 8'000'000'000;
  EXPECT_EQ(forecast(model_, config_, machine_, 8, workload).plan.lockstep, 3);
  config_.lockstep = 12;
  EXPECT_TRUE(throws<CapacityError>([&] { forecast(model_, config_, machine_, 8, workload); },
                                    {"It fits if you leave lockstep on auto"}));
}

TEST_F(Prediction, AMachineWithoutDrivesGetsAsGoodAPlan) {
  config_ = {.device_memory = 2'000'000'000};
  machine_.adam_parameters_per_second = 1e9;
  const double with_drives = predict(10'000, true).step_seconds;
  machine_.nvme_read = machine_.nvme_write = machine_.nvme_capacity = 0;
  EXPECT_LE(predict(10'000, true).step_seconds, 1.01 * with_drives);
}

TEST_F(Prediction, MoreRamNeverFitsLess) {
  // Pinned memory takes page tables on the device, so find the most that the trainer may have.
  config_ = {.stage = 3, .activation_memory = 80'000'000'000};
  machine_.host_memory = 2'000'000'000;
  while (!fits(model_, config_, machine_, 8)) *config_.activation_memory -= 2'000'000;
  for (; machine_.host_memory < 1e12; machine_.host_memory *= 4) {
    EXPECT_TRUE(fits(model_, config_, machine_, 8)) << machine_.host_memory;
  }
}

TEST_F(Prediction, ARefusalNamesOnlySettingsThatFit) {
  config_ = {.device_memory = 2'000'000'000, .host_memory = 25'000'000'000};
  machine_.nvme_capacity = 0;
  EXPECT_TRUE(throws<CapacityError>([&] { predict(1, true); },
                                    {"It fits if you set nvme_dirs, or set moments=int8."}));
  config_.moments = MomentType::Int8;
  EXPECT_TRUE(fits(model_, config_, machine_, 8));
}

TEST_F(Prediction, ChecksAndCompletesTheRatesThatAreAssumed) {
  const Workload workload = Workload::dense(model_, 1000);
  EXPECT_TRUE(
      throws<ConfigError>([&] { forecast(model_, config_, machine_, 8, workload, Machine{}); }));
  Machine one_gpu = machine_;
  one_gpu.gpus = 1;
  one_gpu.fabric_bandwidth = 0;
  EXPECT_EQ(forecast(model_, config_, machine_, 8, workload, one_gpu).step_seconds,
            predict(1000, true).step_seconds);
}

TEST_F(Prediction, SaysWhenNoStageWillHelp) {
  // The page tables of pinned memory take another 0.2 GB.
  config_ = {.activation_memory = 90'000'000'000};
  EXPECT_TRUE(throws<CapacityError>([&] { predict(1, true); },
                                    {"short by 11.2 GB", "No stage", "shorter sequences"}));
  config_ = {};
  model_[7] = {"giant", {{"giant", {30'000'000'000}, DType::BFloat16}}};
  EXPECT_TRUE(throws<CapacityError>([&] { predict(1, true); }, {"No stage", "'giant' of 60 GB"}));
}

TEST_F(Prediction, AMachineFileComesBackWholeAndMistakesNameTheKey) {
  EXPECT_EQ(Machine::from_json(machine_.to_json()).to_json(), machine_.to_json());
  for (const auto& [json, phrase] :
       {std::pair{R"({"gpus": 1.5})", "'gpus'"},
        {R"({"gpus": 1, "pcie_bandwith": 1})", "Did you mean 'pcie_bandwidth'"},
        {R"({"gpus": 1, "nvme_read": "fast"})", "'nvme_read' is \"fast\""},
        {R"({"gpus": 1, "gpus": 2})", "'gpus' twice"},
        {R"({"gpus": 1})", "'device_memory' is missing"}}) {
    EXPECT_TRUE(throws<ConfigError>([json = json] { Machine::from_json(json); }, {phrase}));
  }
}

TEST(Checks, NameALimitWithItsRemedy) {
  const Scratch root;
  for (const auto& [file, text] : {std::pair{"proc/meminfo", "MemAvailable: 64000000 kB"},
                                   {"proc/self/cgroup", "0::/\n"},
                                   {"sys/fs/cgroup/memory.max", "2000000000"},
                                   {"sys/kernel/mm/transparent_hugepage/enabled", "[never]"}}) {
    std::filesystem::create_directories((root.path() / file).parent_path());
    std::ofstream(root.path() / file) << text;
  }
  std::string faults;
  for (const Check& check : detail::check_system({}, root.path())) {
    if (!check.fine) faults += check.text;
  }
  EXPECT_NE(faults.find("leaves 2 GB of the 65.5 GB"), std::string::npos) << faults;
  EXPECT_NE(faults.find("Write madvise"), std::string::npos) << faults;
}

}  // namespace
}  // namespace overspill::test
