// Where pinned memory lies, and what it costs the GPU.

#include <numaif.h>

#include "offload/budget.h"
#include "offload/machine.h"
#include "offload/tiers.h"
#include "src/plan/assumptions.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

/// Each rank's nodes, on a machine with six cores in each of its nodes.
std::vector<std::vector<int>> memory_nodes_of(int nodes, const std::vector<int>& nodes_of_gpus) {
  std::vector<offload::Core> cores(6 * nodes);
  for (int id = 0; id < 6 * nodes; ++id) cores[id] = {id, id / 6, id};
  std::vector<offload::CoreClaim> claims;
  claims.reserve(nodes_of_gpus.size());
  for (const int node : nodes_of_gpus) claims.push_back({cores, node});
  std::vector<std::vector<int>> shares = offload::share_cores(claims);
  for (std::vector<int>& share : shares) share = offload::memory_nodes(share, cores);
  return shares;
}

TEST(HostMemory, IsOnTheNodesOfARanksCores) {
  using Nodes = std::vector<std::vector<int>>;
  EXPECT_EQ(memory_nodes_of(2, {1}), (Nodes{{0, 1}}));
  EXPECT_EQ(memory_nodes_of(2, {0, 0}), (Nodes{{0, 1}, {0, 1}}));
  EXPECT_EQ(memory_nodes_of(2, {0, 0, 1, 1}), (Nodes{{0}, {0}, {1}, {1}}));
  EXPECT_EQ(memory_nodes_of(4, {0, 3}), (Nodes{{0, 1}, {2, 3}}));
  // Each has a third of the last node, which would be the busiest if it held half of their state.
  EXPECT_EQ(memory_nodes_of(4, {0, 1, 2}), (Nodes{{0}, {1}, {2}}));
}

TEST(HostMemory, InterleavesTheStateButNotTheRings) {
  constexpr std::uint64_t kState = 4 << 20;
  constexpr std::uint64_t kRings = 1 << 20;
  const auto device = open_device(Kind::Cpu);
  std::string warnings;
  Config config;
  config.on_warning = [&](const std::string& text) { warnings += text; };
  const auto is_interleaved = [&](const std::vector<int>& nodes, std::uint64_t at) {
    const offload::Tiers tiers(*device, {{0, kState + kRings, 0}}, {Tier::Host, kState, kRings},
                               config, {}, nodes);
    int policy = -1;
    get_mempolicy(&policy, nullptr, 0, tiers.memory({Tier::Host, at, 1}).data(), MPOL_F_ADDR);
    return policy == MPOL_INTERLEAVE;
  };
  const bool last_of_state =
      is_interleaved({0, 1}, kState - 1);  // Linux drops nodes that it lacks.
  if (warnings.starts_with("Cannot place")) GTEST_SKIP() << warnings;
  EXPECT_TRUE(last_of_state);
  EXPECT_TRUE(is_interleaved({0, 1}, 0));
  EXPECT_FALSE(is_interleaved({0, 1}, kState));
  EXPECT_FALSE(is_interleaved({0}, 0));
  EXPECT_EQ(warnings, "");
}

TEST(HostMemory, ThatExceedsItsNodeDoesNotBlameCachedFiles) {
  if (offload::allowed_cores().back().numa_node > 0) GTEST_SKIP() << "There are several nodes.";
  std::string warnings;
  const offload::HostPool pool(1 << 20, 1, [&](const std::string& text) { warnings += text; });
  if (warnings.starts_with("Cannot place")) GTEST_SKIP() << warnings;
  EXPECT_NE(warnings.find("There is only 0 B of RAM there"), std::string::npos) << warnings;
}

TEST(HostMemory, TakesItsPageTablesFromTheGpusBudget) {
  constexpr std::uint64_t kGiB = 1 << 30;
  const offload::Supply supply{{.total_bytes = 24 * kGiB, .free_bytes = 24 * kGiB}, 1280 * kGiB};
  const auto on_device = [&](Config config) {
    config.activation_memory = 4 * kGiB;
    return offload::make_budget(config, supply).bytes[Tier::Device];
  };
  EXPECT_EQ(on_device({}), 18 * kGiB);
  EXPECT_EQ(on_device({.host_memory = 512 * kGiB}), 19 * kGiB);
  EXPECT_EQ(on_device({.device_memory = 24 * kGiB}), 22 * kGiB);
  EXPECT_EQ(on_device({.device_memory = 8 * kGiB}), 8 * kGiB);
}

TEST(HostMemory, ThatAJobCannotUseTakesNothingFromTheGpu) {
  constexpr std::uint64_t kGiB = 1 << 30;
  Machine machine = detail::rates_to_plan_with({}, {.total_bytes = 80 * kGiB}, 8);
  machine.host_memory = 2048 * kGiB;
  const auto page_tables = [&](bool trainable) {
    const ModelSpec model{{"u", {{"t", {kGiB}, DType::BFloat16, trainable}}}};
    const Plan plan = plan_for(model, {.activation_memory = kGiB}, machine, 1);
    return 79 * kGiB - plan.budget_bytes[Tier::Device];
  };
  EXPECT_EQ(page_tables(true), 20 * kGiB / 512);
  EXPECT_EQ(page_tables(false), 2 * kGiB / 512);
}

}  // namespace
}  // namespace overspill::test
