// Buffers that are put away, and where the planner keeps them.

#include <cstring>
#include <random>

#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

constexpr std::size_t kKept = 64 << 10;
constexpr std::size_t kDepth = 12;

ModelSpec deep_model(std::uint64_t parameters = 100) {
  ModelSpec model;
  for (std::size_t i = 0; i < kDepth; ++i) {
    model.push_back({"block", {{std::to_string(i), {parameters}, DType::BFloat16}}});
  }
  return model;
}

Workload keeping(std::uint64_t bytes) {
  Workload workload = Workload::dense(deep_model(), 1);
  for (UnitCall& call : workload.calls) call.kept_bytes = bytes;
  return workload;
}

/// Has one buffer on the device, which it overwrites as soon as the engine allows, and never waits
/// for its stream until the end.
class Stasher {
 public:
  Stasher(Kind kind, Tier home, unsigned seed = 0, bool smallest_pools = false, int lockstep = 1)
      : device_(open_device(kind, 0, seed)),
        host_(*device_, 3 * kKept),
        engine_(detail::Backends{.device = kind == Kind::Gpu ? nullptr : device_,
                                 .tuning = {.smallest_pools = smallest_pools}}
                    .open(deep_model(),
                          {.device = kind == Kind::Gpu ? DeviceKind::Cuda : DeviceKind::Cpu,
                           .nvme_dirs = {scratch_.path()},
                           .workload = keeping(kKept),
                           .activations = home,
                           .lockstep = lockstep})),
        stream_(*device_),
        buffer_(*device_, stream_.get(), std::vector<std::byte>(3 * kKept)) {}
  Stasher(const Stasher&) = delete;
  Stasher& operator=(const Stasher&) = delete;
  ~Stasher() {
    device_->record(stream_.get())->synchronize();
    EXPECT_EQ(wrong_, 0);
    EXPECT_EQ(checked_, asked_);
  }

  std::optional<Stash> put(unsigned seed, std::size_t bytes = kKept, StashOrder order = {}) {
    run_in_stream(*device_, stream_.get(),
                  [=, this] { std::ranges::copy(pattern(seed, bytes), host_.data()); });
    device_->copy(stream_.get(), offload::CopyKind::Up, buffer_.data(), host_.data(), bytes);
    return engine_.put_away({buffer_.data<std::byte>(), bytes}, stream_.get(), order);
  }

  void check(const Stash& stash, unsigned seed) {
    const std::size_t bytes = stash.bytes();
    engine_.get_back(stash, {buffer_.data<std::byte>(), bytes}, stream_.get());
    device_->copy(stream_.get(), offload::CopyKind::Down, host_.data(), buffer_.data(), bytes);
    ++asked_;
    run_in_stream(*device_, stream_.get(), [=, this] {
      ++checked_;
      if (!std::ranges::equal(pattern(seed, bytes), std::span(host_.data(), bytes))) ++wrong_;
    });
  }

  Engine& engine() { return engine_; }

 private:
  static std::vector<std::byte> pattern(unsigned seed, std::size_t bytes) {
    std::vector<std::byte> values(bytes);
    for (std::size_t i = 0; i < bytes; ++i)
      values[i] = std::byte(((i + 1) * (2 * seed + 1)) % 65521);
    return values;
  }

  Scratch scratch_;
  std::shared_ptr<offload::Device> device_;
  Pinned host_;
  Engine engine_;
  offload::OwnedStream stream_;
  OnDevice buffer_;
  int asked_ = 0;
  int checked_ = 0;
  int wrong_ = 0;
};

class Activations : public testing::TestWithParam<Kind> {};

TEST_P(Activations, ComeBackInReverseAndEachByteMovesAtMostOnce) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const Tier home : {Tier::Host, Tier::Nvme}) {
    Stasher stasher(GetParam(), home);
    EXPECT_EQ(stasher.engine().plan().kept_activation_bytes[home], kDepth * kKept);
    for (unsigned pass = 0; pass < 2; ++pass) {
      std::vector<Stash> stashes;
      for (unsigned i = 0; i < kDepth; ++i) stashes.push_back(stasher.put(pass * 100 + i).value());
      EXPECT_FALSE(stasher.put(0, 1)) << "What was not planned for stays with the trainer.";
      for (; !stashes.empty(); stashes.pop_back()) {
        stasher.check(stashes.back(), pass * 100 + stashes.size() - 1);
      }
    }
    stasher.engine().synchronize();
    const Stats stats = stasher.engine().stats();
    EXPECT_EQ(stats.from_device_bytes, 2 * kDepth * kKept);
    EXPECT_EQ(stats.to_device_bytes, 2 * (kDepth - 3) * kKept);  // Three never left the window.
    EXPECT_EQ(stats.nvme_read_bytes, home == Tier::Nvme ? stats.to_device_bytes : 0);
  }
}

TEST_P(Activations, OfAGroupArePrefetchedInTheOrderThatItWantsThem) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  constexpr unsigned kGroup = 5;
  Stasher stasher(GetParam(), Tier::Nvme, 0, false, kGroup);
  EXPECT_EQ(stasher.engine().plan().kept_activation_bytes[Tier::Nvme], kGroup * kDepth * kKept);
  const auto bytes_read = [&] {
    stasher.engine().synchronize();
    return stasher.engine().stats().nvme_read_bytes;
  };
  std::vector<Stash> stashes;
  for (unsigned i = 0; i < kDepth * kGroup; ++i) {
    stashes.push_back(stasher.put(i, kKept, {i / kGroup, i % kGroup}).value());
  }
  std::uint64_t got = 0;
  for (unsigned depth = kDepth; depth-- > 0;) {
    for (unsigned i = depth * kGroup; i < (depth + 1) * kGroup; ++i, ++got) {
      // The window of three stashes is full of those that come next, and none is read twice.
      if (depth == 4) {
        EXPECT_NEAR(bytes_read(), got * kKept, kKept / 4.0);
      }
      stasher.check(stashes[i], i);
    }
  }
  EXPECT_NEAR(bytes_read(), (got - 3) * kKept, kKept / 4.0);
}

TEST_P(Activations, SurviveAnyOrderOfPutsGetsAndDrops) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (unsigned seed = 0; seed < 4; ++seed) {
    Stasher stasher(GetParam(), seed % 2 == 0 ? Tier::Host : Tier::Nvme, seed, seed >= 2);
    std::mt19937 random(seed);
    std::vector<std::pair<Stash, unsigned>> held;
    for (unsigned call = 0; call < 150; ++call) {
      const auto choice = random() % 5;
      if (choice < 2 || held.empty()) {
        const std::size_t bytes = 1 + random() % (choice == 0 ? 5000 : 3 * kKept);
        if (const auto stash = stasher.put(call, bytes)) held.emplace_back(*stash, call);
        continue;
      }
      const auto chosen = held.begin() + static_cast<long>(random() % held.size());
      if (choice < 4) stasher.check(chosen->first, chosen->second);
      if (choice > 2) held.erase(chosen);
    }
    held.clear();
    for (unsigned i = 0; i < kDepth; ++i) held.emplace_back(stasher.put(i).value(), i);
  }
}

INSTANTIATE_TEST_SUITE_P(On, Activations, kEveryKind, kind_name);

TEST(ActivationsMisused, AreRefusedAndTheEngineGoesOn) {
  const Config config{.device = DeviceKind::Cpu, .tokens = 64, .activations = Tier::Host};
  Engine engine(deep_model(), config);
  Engine other(deep_model(), config);
  const std::vector<std::byte> values(100, std::byte{7});
  std::vector<std::byte> out(100);
  Stash stash = engine.put_away(values).value();
  EXPECT_TRUE(throws<UsageError>([&] { other.get_back(stash, out); }, {"another engine"}));
  EXPECT_TRUE(throws<ConfigError>(
      [&] {
        engine.get_back(stash, {out.data(), 99});
      },
      {"100", "99"}));
  engine.get_back(engine.put_away({}).value(), {});
  engine.get_back(stash, out);
  EXPECT_EQ(out, values);
  const Stash outlives = stash;
  stash.release();
  EXPECT_TRUE(throws<UsageError>([&] { engine.get_back(stash, out); }, {"released"}));
  engine.close();
  EXPECT_TRUE(throws<UsageError>([&] { engine.get_back(outlives, out); }, {"closed"}));
  EXPECT_FALSE(Engine(deep_model(), {.device = DeviceKind::Cpu}).put_away(values));
}

TEST(ActivationsPlanned, StayOnTheDeviceAsFarAsTheyFitAndThenFillRamAndTheDrives) {
  constexpr std::uint64_t kGiB = 1 << 30;
  Machine machine = assumed_machine({.device = DeviceKind::Cpu});
  machine.gpus = 1;
  machine.device_memory = 16 * kGiB;
  machine.host_memory = 10 * kGiB;
  machine.nvme_capacity = 100 * kGiB;
  const ModelSpec model = deep_model(1 << 20);
  Config config;
  const auto plan_keeping = [&](std::uint64_t each) {
    config.workload = keeping(each);
    config.workload->working_bytes = 2 * kGiB;
    const Plan plan = plan_for(model, config, machine, 1);
    const TierBytes kept = plan.kept_activation_bytes;
    EXPECT_EQ(kept[Tier::Device] + kept[Tier::Host] + kept[Tier::Nvme], kDepth * each);
    EXPECT_GE(plan.activation_bytes, 2 * kGiB + kept[Tier::Device]);
    EXPECT_LE(plan.activation_bytes + plan.total_bytes[Tier::Device], machine.device_memory);
    return kept;
  };
  EXPECT_EQ(plan_keeping(kGiB)[Tier::Device], kDepth * kGiB);
  const TierBytes some = plan_keeping(kGiB * 5 / 4);
  EXPECT_GT(some[Tier::Device], 8 * kGiB);
  EXPECT_GT(some[Tier::Host], kGiB);
  EXPECT_EQ(some[Tier::Nvme], 0);
  const TierBytes most = plan_keeping(2 * kGiB);
  EXPECT_GT(most[Tier::Host], 7 * kGiB);
  EXPECT_GT(most[Tier::Nvme], kGiB);

  config.activations = Tier::Device;
  EXPECT_FALSE(fits(model, config, machine, 1));
  EXPECT_TRUE(throws<CapacityError>([&] { plan_for(model, config, machine, 1); },
                                    {"It fits if you leave activations on auto"}));

  // A user who sets the trainer's room gets it, and a plan even if the excess has nowhere to go.
  config.activations.reset();
  config.activation_memory = 10 * kGiB;
  EXPECT_LE(plan_keeping(kGiB)[Tier::Device], 8 * kGiB);
  machine.nvme_capacity = 0;
  config.workload = keeping(4 * kGiB);
  EXPECT_EQ(plan_for(model, config, machine, 1).activation_bytes, 10 * kGiB);
}

}  // namespace
}  // namespace overspill::test
