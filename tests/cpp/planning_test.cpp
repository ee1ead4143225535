// Decisions that touch no memory: settings, placement, cores and the order of fetches.

#include <sched.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "kernels/host/grains.h"
#include "kernels/host/workers.h"
#include "offload/machine.h"
#include "src/plan/assumptions.h"
#include "src/schedule/fetch_order.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

constexpr std::uint64_t kGB = 1'000'000'000;

TEST(Settings, SizesInEverySpelling) {
  EXPECT_EQ(parse_size("80GB"), 80 * kGB);
  EXPECT_EQ(parse_size("60 GiB"), std::uint64_t{60} << 30);
  EXPECT_EQ(parse_size("1.5t"), 1500 * kGB);
  EXPECT_EQ(parse_size("1e9"), kGB);
  for (const char* bad : {"", "GB", "-1", "nan", "1e30", "4 apples"}) {
    EXPECT_TRUE(throws<ConfigError>([&] { parse_size(bad); })) << bad;
  }
}

TEST(Settings, ComeFromJsonAndMistakesAreNamed) {
  Config config;
  config.set_json(
      R"({"optimizer": "CPU", "stage": 2, "host_memory": 1e9, "nvme_dirs": ["a", "b"]})");
  EXPECT_EQ(config.optimizer, Tier::Host);
  EXPECT_EQ(config.stage, 2);
  EXPECT_EQ(config.host_memory, kGB);
  EXPECT_EQ(config.nvme_dirs.size(), 2);
  EXPECT_TRUE(
      throws<ConfigError>([&] { config.set("optimiser", "host"); }, {"Did you mean 'optimizer'"}));
  EXPECT_TRUE(throws<ConfigError>([&] { config.set("weights", "ssd"); }, {"weights", "nvme"}));
  EXPECT_TRUE(throws<ConfigError>([] { Config{.weights = Tier::Nvme}.validate(); }, {"nvme_dirs"}));
}

TEST(Settings, AreReadInUtf8AndUtf16WithOrWithoutAMark) {
  for (const std::u16string_view mark : {u"", u"\uFEFF"}) {
    for (const int high : {0, 1}) {
      std::string bytes;
      for (const char16_t unit :
           std::u16string(mark) + u"{\"nvme_dirs\": \"\u00e9\U0001F642\"} // \u00e9") {
        for (const int half : {high, 1 - high}) bytes += static_cast<char>(unit >> (8 * half));
      }
      Config config;
      config.set_json(bytes);
      EXPECT_EQ(config.nvme_dirs, std::vector<std::filesystem::path>{"\u00e9\U0001F642"});
    }
  }
  Config config;
  config.set_json("\xef\xbb\xbf{\"stage\": 2} // Latin-1: \xe9");
  EXPECT_EQ(config.stage, 2);
}

TEST(Settings, TheDeviceMayNameAGpu) {
  Config config;
  config.set("device", "CUDA:3");
  EXPECT_EQ(config.device, DeviceKind::Cuda);
  EXPECT_EQ(config.gpu, 3);
  for (const char* bad : {"", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "cpu:1"}) {
    EXPECT_TRUE(throws<ConfigError>([&] { config.set("device", bad); }, {"device"})) << bad;
  }
  config.set("device", "cuda");
  EXPECT_EQ(config.gpu, std::nullopt);
}

TEST(Settings, HintsAreCountsAndAMachineIsAFile) {
  Config config;
  config.set_json(
      R"({"tokens": 4096, "accumulate": "2", "update": "CPU", "machine": "none.json"})");
  EXPECT_EQ(std::tuple(config.tokens, config.accumulate, config.update),
            std::tuple(4096, 2, UpdateOn::Host));
  for (const char* bad : {"0", "-1", "1.5", "1e30", "many"}) {
    EXPECT_TRUE(throws<ConfigError>([&] { config.set("tokens", bad); }, {"tokens"})) << bad;
  }
  config.device = DeviceKind::Cpu;
  EXPECT_TRUE(throws<ConfigError>([&] { Engine({{"u", {{"t", {4}}}}}, config); }, {"'none.json'"}));
}

TEST(NominalRates, FollowTheGpusRevisionAndTheMeasuredFabric) {
  const auto rates = [](int generation, int revision, double fabric) {
    const offload::DeviceInfo gpu{
        .total_bytes = 48 * kGB, .generation = generation, .revision = revision};
    return detail::rates_to_plan_with({}, gpu, 32, fabric);
  };
  EXPECT_LT(rates(8, 9, 0).fabric_bandwidth, rates(8, 9, 0).pcie_bandwidth) << "an L40S";
  EXPECT_GT(rates(8, 0, 0).fabric_bandwidth, rates(8, 0, 0).pcie_bandwidth) << "an A100";
  EXPECT_EQ(rates(9, 0, 19e9).fabric_bandwidth, 22e9) << "H100s without NVLink";
  EXPECT_EQ(rates(9, 0, 25e9).fabric_bandwidth, 22e9);
  EXPECT_EQ(rates(9, 0, 280e9).fabric_bandwidth, 350e9);
  EXPECT_EQ(rates(8, 6, 50e9).fabric_bandwidth, 60e9) << "two A6000s with a bridge";
}

/// Plans with the nominal rates of H100s.
detail::Planned make_plan(const detail::Layout& layout, const Config& config,
                          const offload::Budget& budget, int rank) {
  const offload::DeviceInfo gpu{.total_bytes = 80 * kGB, .generation = 9};
  return detail::make_plan(
      {layout, config, budget, rank},
      {detail::rates_to_plan_with(config, gpu, 200), detail::workload_to_plan_for(config, layout)});
}

/// Plans a bf16 model of 80 blocks for eight GPUs of 80 GB.
Plan plan_blocks(std::uint64_t parameters, const Config& config, std::uint64_t ram = 2000 * kGB) {
  ModelSpec model;
  for (int i = 0; i < 80; ++i) {
    model.push_back({"block", {{std::to_string(i), {parameters / 80}, DType::BFloat16}}});
  }
  const offload::Supply supply{
      {"cuda:0", "", 0, 80 * kGB, 80 * kGB}, ram, config.nvme_dirs.empty() ? 0 : 4000 * kGB, 8};
  return make_plan({model, 8}, config, offload::make_budget(config, supply), 0).plan;
}

TEST(Planner, TakesTheLowestStageThatFitsUnlessAnotherIsMuchFaster) {
  const Config long_steps{.accumulate = 16};
  EXPECT_EQ(plan_blocks(3 * kGB, long_steps).stage, 0);
  EXPECT_EQ(plan_blocks(7 * kGB, long_steps).stage, 1);
  EXPECT_EQ(plan_blocks(12 * kGB, long_steps).stage, 2);
  EXPECT_EQ(plan_blocks(3 * kGB, {}).stage, 2) << "lower ones pass over the whole gradient again";
  const Plan plan = plan_blocks(20 * kGB, {});
  EXPECT_EQ(plan.stage, 3);
  EXPECT_EQ(plan.state_bytes(Tier::Host), 0);
  EXPECT_EQ(plan_blocks(20 * kGB, long_steps).stage, 2) << "stage 3 gathers for each micro-batch";
}

TEST(Planner, FillsEachTierBeforeItUsesTheNext) {
  const Plan roomy = plan_blocks(70 * kGB, {.optimizer = Tier::Host});
  EXPECT_NEAR(roomy.state_bytes(Tier::Host) * 8.0, 700.0 * kGB, 0.1 * kGB);
  EXPECT_NEAR(roomy.state_bytes(Tier::Device) * 8.0, 280.0 * kGB, 0.1 * kGB);

  const Plan tight = plan_blocks(70 * kGB, {.nvme_dirs = {"drive"}}, 256 * kGB);
  for (const Tier tier : kTiers) {
    EXPECT_GT(tight.state_bytes(tier), 0);
    EXPECT_LE(tight.total_bytes[tier], tight.budget_bytes[tier]);
    if (tier == Tier::Nvme) continue;
    EXPECT_GT(tight.total_bytes[tier], tight.budget_bytes[tier] - 1.6 * kGB) << "a unit's state";
  }
}

TEST(Planner, GivesUpLeasesOnlyForATrainerThatGivesHints) {
  EXPECT_EQ(plan_blocks(70 * kGB, {.nvme_dirs = {"drive"}}, 256 * kGB).weight_leases, 3);
  EXPECT_EQ(
      plan_blocks(70 * kGB, {.nvme_dirs = {"drive"}, .tokens = 4096}, 256 * kGB).weight_leases, 2);
}

TEST(Planner, OffloadsNothingOfAJobThatOnlyJustFits) {
  ModelSpec model;
  for (int i = 0; i < 20; ++i) {
    model.push_back({"block", {{std::to_string(i), {kGB / 10}, DType::BFloat16, i == 19}}});
  }
  for (const int ranks : {1, 2}) {
    const detail::Layout layout(model, ranks);
    const Config config{.stage = 3, .tokens = 1 << 16};
    const Plan roomy = make_plan(layout, config, {{{80 * kGB, 80 * kGB, 0}}}, 0).plan;
    const offload::Budget tight{{{roomy.total_bytes[Tier::Device] - 1, 80 * kGB, 0}}};
    EXPECT_EQ(make_plan(layout, config, tight, 0).plan.state_bytes(Tier::Host), 0) << ranks;
  }
}

TEST(Planner, PlansATensorOfMoreThanTwoBillionElements) {
  const std::uint64_t elements = (std::uint64_t{1} << 31) + 17;
  EXPECT_EQ(plan_blocks(80 * elements, {.nvme_dirs = {"drive"}}).parameters, 80 * elements);
}

TEST(Planner, KeepsPlanesFromLyingAPowerOfTwoApart) {
  const detail::Layout layout({{"square", {{"square", {8192, 8192}}}}}, 1);
  const offload::Budget budget{.bytes = {{10 * kGB, 10 * kGB, 0}}};
  const detail::Cells cell = make_plan(layout, {.optimizer = Tier::Host}, budget, 0).map.cells[0];
  EXPECT_NE((cell.exp_avg_sq.region.offset - cell.exp_avg.region.offset) % (1 << 20), 0);
}

TEST(Planner, KeepsAsMuchInFlightForEachOfARanksDrives) {
  const detail::Layout layout({{"unit", {{"tensor", {kGB}, DType::BFloat16}}}}, 1);
  const auto fetch_buffers = [&](std::size_t drives, std::uint64_t ram) {
    Config config{.weights = Tier::Nvme, .optimizer = Tier::Nvme};
    config.nvme_dirs.resize(drives, "drive");
    return make_plan(layout, config, {{{80 * kGB, ram, 100 * kGB}}}, 0).map.fetch_buffers.count;
  };
  EXPECT_EQ(fetch_buffers(8, 10 * kGB), 8 * fetch_buffers(1, 10 * kGB));
  EXPECT_EQ(fetch_buffers(8, kGB), 4 * fetch_buffers(1, kGB));
}

TEST(Planner, RefusesWithASettingThatFitsExactly) {
  for (const std::string setting : {"device_memory", "host_memory"}) {
    Config config{.nvme_dirs = {"drive"}};
    config.set(setting, "1000");
    std::string message;
    try {
      plan_blocks(70 * kGB, config);
    } catch (const CapacityError& error) {
      message = error.what();
    }
    const std::size_t at = message.find("Set " + setting + "=");
    ASSERT_NE(at, std::string::npos) << message;
    const std::uint64_t needed = std::stoull(message.substr(at + setting.size() + 5));
    config.set(setting, std::to_string(needed));
    EXPECT_NO_THROW(plan_blocks(70 * kGB, config));
    config.set(setting, std::to_string(needed - 1));
    EXPECT_TRUE(
        throws<CapacityError>([&] { plan_blocks(70 * kGB, config); }, {std::to_string(needed)}));
  }
}

TEST(Planner, NamesTheStageThatCanOffloadAPlane) {
  EXPECT_TRUE(throws<ConfigError>([] { plan_blocks(kGB, {.stage = 2, .weights = Tier::Host}); },
                                  {"stage=3"}));
  EXPECT_TRUE(throws<CapacityError>([] { plan_blocks(70 * kGB, {}, 256 * kGB); }, {"nvme_dirs"}));
}

using Shares = std::vector<std::vector<int>>;

/// Two sockets of four cores, each with a hyperthread eight further on.
std::vector<offload::Core> cores_of(std::initializer_list<int> ids) {
  std::vector<offload::Core> cores;
  for (const int id : ids) cores.push_back({id, id % 8 / 4, id % 8});
  return cores;
}

TEST(Cores, EachRankHasItsOwnNearItsGpu) {
  const auto all = cores_of({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  const std::vector<offload::CoreClaim> ranks{{all, 1}, {all, 0}, {all, 1}, {all, 0}};
  EXPECT_EQ(offload::share_cores(ranks),
            (Shares{{4, 5, 12, 13}, {0, 1, 8, 9}, {6, 7, 14, 15}, {2, 3, 10, 11}}));
}

TEST(Cores, OfNodesWithoutAGpuGoToTheNearestRanks) {
  std::vector<offload::Core> all(8);
  for (int id = 0; id < 8; ++id) all[id] = {id, id / 2, id};
  using Claims = std::vector<offload::CoreClaim>;
  EXPECT_EQ(offload::share_cores(Claims{{all, 3}, {all, 1}}), (Shares{{4, 5, 6, 7}, {0, 1, 2, 3}}));
  // Some virtual machines report every GPU on node 0.
  EXPECT_EQ(offload::share_cores(Claims{{all, 0}, {all, 0}}), (Shares{{0, 2, 3, 4}, {1, 5, 6, 7}}));
}

/// Deals the grains out in turn, as threads of equal speed would take them.
void expect_even_split(const std::vector<std::size_t>& counts, std::size_t threads) {
  const kernels::Grains grains(counts, threads);
  ASSERT_EQ(grains.size() % threads, 0);
  std::vector<std::size_t> blocks(threads);
  std::vector<std::size_t> covered(counts.size());
  for (std::size_t grain = 0; grain < grains.size(); ++grain) {
    grains.for_each_part(grain, [&](std::size_t array, std::size_t first, std::size_t count) {
      EXPECT_EQ(first, covered.at(array));
      EXPECT_EQ(first % kernels::kMomentBlock, 0);
      covered.at(array) += count;
      blocks[grain % threads] += (count + kernels::kMomentBlock - 1) / kernels::kMomentBlock;
    });
  }
  EXPECT_EQ(covered, counts);
  const auto [least, most] = std::ranges::minmax(blocks);
  EXPECT_GT(least, 0);
  EXPECT_LE(most - least, grains.size() / threads);
}

TEST(Cores, GetEqualPartsOfEveryTile) {
  for (const std::size_t threads : {2, 7, 25, 61}) {
    for (std::size_t tile = kernels::kNormBlock; tile <= 1 << 22; tile *= 2) {
      SCOPED_TRACE(testing::Message() << tile << " elements on " << threads << " threads");
      expect_even_split({tile}, threads);
      expect_even_split({tile / 3, 0, 1, 1024, tile / 2 + 77, tile / 6}, threads);
      expect_even_split(std::vector<std::size_t>(tile / 1024, 1024), threads);
    }
  }
  EXPECT_EQ(kernels::Grains({100, 100}, 25).size(), 1);
}

TEST(Cores, AreTheOnlyOnesThatWorkersUse) {
  const int core = offload::allowed_cores().back().id;
  if (offload::allowed_cores().size() < 2) GTEST_SKIP() << "There is only one core.";
  kernels::Workers workers(2, {core});
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> seen = false;
  workers.run(2, [&](std::size_t) {
    if (std::this_thread::get_id() == caller) return seen.wait(false);
    EXPECT_EQ(offload::allowed_cores().size(), 1);
    EXPECT_EQ(sched_getcpu(), core);
    seen = true;
    seen.notify_all();
  });
}

TEST(Memory, OnAnotherNodeThanWasAskedForIsReported) {
  if (offload::allowed_cores().back().numa_node > 0) GTEST_SKIP() << "There are several nodes.";
  std::string warnings;
  const auto warn = [&](const std::string& text) { warnings += text; };
  const offload::HostPool near(1 << 20, 0, warn);
  if (warnings.starts_with("Cannot place")) GTEST_SKIP() << warnings;
  EXPECT_EQ(warnings, "");
  const offload::HostPool far(1 << 20, 1, warn);
  EXPECT_NE(warnings.find("100% of 1.05 MB"), std::string::npos) << warnings;
}

TEST(Cores, StayInsideANarrowMask) {
  const auto two = cores_of({2, 3});
  using Claims = std::vector<offload::CoreClaim>;
  EXPECT_EQ(offload::share_cores(Claims{{two, 1}, {two, 1}, {two, 0}}), (Shares{{2}, {3}, {2}}));
  EXPECT_EQ(offload::share_cores(Claims{{cores_of({0, 1, 2}), 0}, {cores_of({0}), 0}}),
            (Shares{{1, 2}, {0}}));
}

class MachineFiles : public testing::Test {
 protected:
  void write(const std::string& name, const char* text) const {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  }

  const Scratch root;
};

TEST_F(MachineFiles, ShowAGpuUnlessItIsWithheld) {
  unsetenv("CUDA_VISIBLE_DEVICES");
  write("dev/nvidiactl", "");
  write("sys/bus/pci/devices/0000:17:00.0/vendor", "0x10de\n");
  write("sys/bus/pci/devices/0000:17:00.0/class", "0x030200\n");
  EXPECT_TRUE(offload::gpu_is_present(root.path())) << "it lacks its driver";
  write("sys/bus/pci/devices/0000:17:00.0/driver", "");
  EXPECT_FALSE(offload::gpu_is_present(root.path())) << "the container was not given it";
  write("dev/nvidia3", "");
  EXPECT_TRUE(offload::gpu_is_present(root.path()));
  for (const char* none : {"", "-1"}) {
    setenv("CUDA_VISIBLE_DEVICES", none, 1);
    EXPECT_FALSE(offload::gpu_is_present(root.path()));
  }
  unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST_F(MachineFiles, GiveTheTightestCgroup) {
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(offload::available_memory(root.path()), 8000 * 1024);
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  write("sys/fs/cgroup/jobs/memory.max", "5000\n");
  write("sys/fs/cgroup/jobs/memory.current", "3000\n");
  write("sys/fs/cgroup/jobs/memory.stat", "anon 2000\ninactive_file 600\nactive_file 400\n");
  write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  EXPECT_EQ(offload::available_memory(root.path()), 3000);
  EXPECT_EQ(offload::cpu_quota(root.path()), 2.5);
}

TEST(Launchers, GiveRankSizeAndAPlaceToMeet) {
  for (const auto& names :
       {std::array{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}}) {
    for (std::size_t i = 0; i < 4; ++i)
      setenv(names.at(i), std::array{"5", "8", "1", "4"}.at(i), 1);
    const World world = World::from_environment();
    EXPECT_EQ(std::tie(world.rank, world.size, world.local_rank), std::tuple(5, 8, 1));
    EXPECT_TRUE(throws<ConfigError>(
        [&] {
          Engine({{"u", {{"t", {4}}}}}, {}, world);
        },
        {"OVERSPILL_RENDEZVOUS"}));
    setenv(names[3], "8", 1);
    EXPECT_NE(World::from_environment().rendezvous, nullptr);
    for (const char* name : names) unsetenv(name);
  }
  EXPECT_EQ(World::from_environment().size, 1);
}

TEST(FetchOrder, FollowsTheLastStepAndRecoversFromADetour) {
  using Units = std::vector<std::size_t>;
  detail::FetchOrder order(5);
  EXPECT_EQ(order.upcoming(3), (Units{0, 1, 2}));
  for (const std::size_t unit : {4, 2, 0, 3, 0, 2, 4}) order.fetched(unit);
  order.stepped();
  EXPECT_EQ(order.upcoming(4), (Units{4, 2, 0, 3}));
  for (const std::size_t unit : {4, 1, 2, 0}) order.fetched(unit);
  EXPECT_EQ(order.upcoming(1), (Units{3}));
}

}  // namespace
}  // namespace overspill::test
