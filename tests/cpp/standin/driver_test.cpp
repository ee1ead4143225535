// The engine on drivers that are old, or that pin little.

#include <numeric>

#include "tests/cpp/standin/pretend_gpu.h"
#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

class CudaDriver : public testing::Test {
 protected:
  static constexpr std::size_t kMiB = 1 << 20;

  void TearDown() override { standin::driver() = {}; }

  static void open_engine() {
    Config config{.optimizer = Tier::Host, .gpu = 0};
    config.on_pinning = [](auto...) { ADD_FAILURE() << "The error comes only after pinning."; };
    Engine({{"u", {{"t", {4}}}}}, config);
  }

  const std::string built_ = "built with CUDA " + std::to_string(CUDART_VERSION / 1000) + ".";
};

TEST_F(CudaDriver, ThatIsTooOldIsNamedBesideTheToolkit) {
  const std::string least = CUDART_VERSION < 13000 ? "525 or newer" : "580 or newer";
  standin::driver().version = 11080;
  EXPECT_TRUE(throws<ConfigError>(open_engine, {built_, "supports CUDA 11.8", least}));
  standin::driver().version = 0;
  EXPECT_TRUE(throws<ConfigError>(open_engine, {built_, "no NVIDIA driver", least}));
  if (CUDART_VERSION < 13000) return;
  standin::driver().version = 12040;
  EXPECT_TRUE(throws<ConfigError>(open_engine, {built_, "supports CUDA 12.4", "scripts/wheel"}));
}

TEST_F(CudaDriver, ThatCannotLoadTheKernelsFailsWhenTheDeviceOpens) {
  standin::driver().compiles_ptx = false;
  EXPECT_TRUE(throws<DeviceError>(open_engine, {"capability 9.x", built_, "driver supports CUDA"}));
}

TEST_F(CudaDriver, ThatRefusesLargeRegistrationsGetsSmallerOnes) {
  standin::driver().largest_registration = 3 * kMiB;
  const auto device = open_device(Kind::Gpu, 0);
  const offload::OwnedStream stream(*device);
  std::vector<int> values(9 * kMiB / sizeof(int) + 5);
  std::iota(values.begin(), values.end(), 0);
  OnDevice memory(*device, stream.get(), values);
  // From the middle of one registration, across several.
  const Pinned back(*device, 9 * kMiB);
  device->copy(stream.get(), offload::CopyKind::Down, back.data<int>() + 7, memory.data(),
               8 * kMiB);
  device->record(stream.get())->synchronize();
  EXPECT_TRUE(std::equal(&values[0], &values[8 * kMiB / sizeof(int)], back.data<int>() + 7));
}

TEST_F(CudaDriver, ThatRunsOutOfPinnableMemorySaysHowFarItGotAndKeepsNone) {
  standin::driver().pinnable_bytes = 7 * kMiB;
  const auto device = open_device(Kind::Gpu, 0);
  EXPECT_TRUE(
      throws<CapacityError>([&] { Pinned(*device, 9 * kMiB); }, {"only 6.29 MB of 9.44 MB"}));
  EXPECT_NO_THROW(Pinned(*device, 6 * kMiB));
}

TEST_F(CudaDriver, OneGpuNeedsNoNccl) {
  for (const int ranks : {1, 2}) {
    const standin::Misbehaviour watched;
    train({.model = {{"u", {{"t", {5000}}}}},
           .config = {.stage = 3},
           .ranks = ranks,
           .steps = 1,
           .kind = Kind::Gpu});
    // Each use of the library starts with this call.
    EXPECT_EQ(watched.calls().contains("ncclGetVersion"), ranks > 1);
  }
}

}  // namespace
}  // namespace overspill::test
