// Whom the watchdog blames, and when it leaves a job alone.

#include <thread>

#include "src/comm/peers.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

TEST(Peers, BlameTheCauseBeforeItsEffects) {
  using State = detail::Pulse::State;
  using Peer = detail::Heartbeats::Peer;
  std::vector<Peer> suspects{
      {1, {State::Working, 6}, 1},        {2, {State::FailedWithPeer, 7, "Rank 9 is lost"}, 1},
      {3, {State::Left, 7}, 1, false},    {4, {State::Working, 7}, 0},
      {5, {State::Working, 7}, 1, false}, {6, {State::Failed, 7, "no space"}, 1, false}};
  for (const char* expected :
       {"Rank 6 failed: no space", "Rank 5 has died", "Rank 4 has not answered for 9 s",
        "Rank 3 has died or left", "Rank 9 is lost", "Rank 1 has not started"}) {
    detail::Peers peers;
    peers.update(std::vector<Peer>(suspects.size()), 0);
    peers.update(suspects, 9);
    const std::string blamed =
        peers.blame({.suspect_silence = 5, .in_collective = true, .stuck_in = 7});
    EXPECT_TRUE(blamed.starts_with(expected)) << blamed;
    suspects.pop_back();
  }
}

TEST(Watchdog, LeavesAloneAnIdleJobAndARankThatOutlivesTheOthers) {
  on_ranks(2, [](const World& world) {
    const detail::Backends hasty{.grace = std::chrono::milliseconds(100)};
    Engine engine =
        hasty.open({{"unit", {{"tensor", {4}}}}}, {.device = DeviceKind::Cpu, .timeout = 2}, world);
    engine.load_weights([](auto...) {});
    const auto idle = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2500)); };
    idle();
    EXPECT_EQ(engine.mean(world.rank), 0.5);
    if (world.rank == 1) return;
    idle();
    EXPECT_EQ(engine.step_count({0, 0}), 0);
  });
}

}  // namespace
}  // namespace overspill::test
