// Drives that damage data and report success.

#include <cstring>
#include <future>
#include <numeric>

#include "tests/cpp/support/faulty_queue.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

enum class Damage : std::uint8_t { FlippedBit, LostWrite, MisplacedBlock };

class DamagingDrive : public testing::TestWithParam<std::tuple<IoBackend, Damage>> {
 protected:
  static constexpr std::size_t kCount = 8192;
  static constexpr const char* kCause = "returned other data than was written";

  void SetUp() override {
    try {
      nvme::make_io_queue(config_.io, 1, {}, {});
    } catch (const ConfigError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Damages the next write, once `armed_` is set.
  offload::QueueWrapper drive() {
    return with_fault([this](nvme::IoRequest& request, auto) {
      if (request.direction == nvme::Direction::Write && armed_.exchange(false)) damage(request);
      return true;
    });
  }

  Engine open() {
    Engine engine = detail::Backends{.wrap_queue = drive()}.open(model_, config_);
    engine.load_weights([](auto...) {});
    return engine;
  }

  /// No two blocks are alike, and neither are two seeds.
  static std::vector<float> values(float seed) {
    std::vector<float> result(kCount);
    std::iota(result.begin(), result.end(), seed);
    return result;
  }

  void step(Engine& engine, float seed) {
    const std::vector<float> gradient = values(seed);
    const void* address = gradient.data();
    engine.submit(0, {&address, 1});
    engine.step(std::array{Group{trainable_tensors(model_)}});
  }

  /// Saves one good step, and then tries to save a second one over it.
  void expect_no_damage_in_checkpoint() {
    const std::filesystem::path saved = elsewhere_.path() / "saved";
    Engine engine = open();
    step(engine, 1);
    engine.save(saved);
    armed_ = true;
    const auto go_on = [&] {
      step(engine, -5000);
      engine.synchronize();
      engine.save(saved);
    };
    EXPECT_TRUE(throws<IoError>(go_on, {kCause, scratch_.path().string()}));
    EXPECT_TRUE(throws<IoError>([&] { engine.save(saved); }, {kCause}));
    const Checkpoint checkpoint(saved);
    EXPECT_NO_THROW(checkpoint.verify());
    EXPECT_EQ(checkpoint.step_count("tensor"), 1);
  }

  Scratch scratch_;
  Scratch elsewhere_;
  ModelSpec model_{{"unit", {{"tensor", {kCount}}}}};
  Config config_{.weights = Tier::Host,
                 .gradients = Tier::Host,
                 .optimizer = Tier::Host,
                 .device = DeviceKind::Cpu,
                 .nvme_dirs = {scratch_.path()},
                 .io = std::get<IoBackend>(GetParam())};
  std::atomic<bool> armed_ = false;

 private:
  void damage(nvme::IoRequest& request) {
    const std::span<std::byte> copy = spare_.memory().first(request.buffer.size());
    std::ranges::copy(request.buffer, copy.begin());
    request.buffer = copy;
    switch (std::get<Damage>(GetParam())) {
      case Damage::FlippedBit:
        copy.back() ^= std::byte{1};
        break;
      case Damage::LostWrite:
        request.direction = nvme::Direction::Read;
        break;
      case Damage::MisplacedBlock:
        request.offset += nvme::kAlignment;
        break;
    }
  }

  offload::HostPool spare_{nvme::StripedStore::kStripeBytes};
};

TEST_P(DamagingDrive, IsNamedAmongSeveral) {
  using nvme::CheckedStore;
  constexpr std::size_t kStripe = nvme::StripedStore::kStripeBytes;
  const offload::HostPool pool(2 * kStripe + nvme::kAlignment);
  const std::span<std::byte> both = pool.memory().first(2 * kStripe);
  const std::array directories{elsewhere_.path(), scratch_.path()};
  CheckedStore store(directories, both.size(), pool.memory().subspan(both.size()),
                     drive()(nvme::make_io_queue(config_.io, 4, {}, {})), [](const auto&) {});
  const auto transfer = [&](nvme::Direction direction, std::size_t offset, std::size_t bytes) {
    const auto done = std::make_shared<std::promise<std::string>>();
    store.transfer(direction, offset, both.subspan(offset, bytes), [done](const auto& failure) {
      try {
        if (failure) std::rethrow_exception(failure);
        done->set_value("");
      } catch (const IoError& error) {
        done->set_value(error.what());
      }
    });
    return done->get_future().get();
  };

  EXPECT_EQ(transfer(nvme::Direction::Read, 0, both.size()), "");  // Nothing was written yet.
  std::memcpy(&both[kStripe], values(1).data(), kCount * sizeof(float));
  EXPECT_EQ(transfer(nvme::Direction::Write, 0, kStripe), "");
  armed_ = true;
  EXPECT_EQ(transfer(nvme::Direction::Write, kStripe, kStripe), "");
  EXPECT_EQ(transfer(nvme::Direction::Read, 0, kStripe), "");
  const std::string error = transfer(nvme::Direction::Read, 0, both.size());
  EXPECT_NE(error.find(scratch_.path()), std::string::npos) << error;
  EXPECT_EQ(error.find(elsewhere_.path()), std::string::npos) << error;
}

TEST_P(DamagingDrive, SpoilsNoCheckpointThroughWeights) {
  config_.weights = Tier::Nvme;
  expect_no_damage_in_checkpoint();
}

TEST_P(DamagingDrive, SpoilsNoCheckpointThroughGradients) {
  config_.gradients = Tier::Nvme;
  expect_no_damage_in_checkpoint();
}

TEST_P(DamagingDrive, SpoilsNoCheckpointThroughMoments) {
  config_.optimizer = Tier::Nvme;
  expect_no_damage_in_checkpoint();
}

TEST_P(DamagingDrive, GivesBackNoActivations) {
  constexpr std::size_t kDepth = 12;
  for (std::size_t i = 1; i < kDepth; ++i) model_.push_back({"unit", {{std::to_string(i), {4}}}});
  config_.workload = Workload::dense(model_, 1);
  for (UnitCall& call : config_.workload->calls) call.kept_bytes = kCount * sizeof(float);
  config_.activations = Tier::Nvme;
  Engine engine = open();
  armed_ = true;
  std::vector<Stash> stashes;
  for (std::size_t i = 0; i < kDepth; ++i) {
    const std::vector<float> kept = values(static_cast<float>(i));
    stashes.push_back(engine.put_away(std::as_bytes(std::span(kept))).value());
  }
  const auto get_back = [&] {
    for (std::size_t i = kDepth; i-- > 0;) {
      std::vector<float> back(kCount);
      engine.get_back(stashes[i], std::as_writable_bytes(std::span(back)));
      EXPECT_EQ(back, values(static_cast<float>(i)));
    }
  };
  EXPECT_TRUE(throws<IoError>(get_back, {kCause, scratch_.path().string()}));
}

std::string drive_name(const testing::TestParamInfo<DamagingDrive::ParamType>& info) {
  const auto [io, damage] = info.param;
  return std::string(io == IoBackend::IoUring ? "IoUring" : "Threads") +
         std::array{"FlippedBit", "LostWrite", "MisplacedBlock"}.at(static_cast<int>(damage));
}

INSTANTIATE_TEST_SUITE_P(With, DamagingDrive,
                         testing::Combine(testing::Values(IoBackend::IoUring, IoBackend::Threads),
                                          testing::Values(Damage::FlippedBit, Damage::LostWrite,
                                                          Damage::MisplacedBlock)),
                         drive_name);

}  // namespace
}  // namespace overspill::test
