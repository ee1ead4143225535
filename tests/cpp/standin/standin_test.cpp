// The stand-in is worth something only if it does reject mistakes.

#include <cuda_runtime_api.h>

#include "src/comm/gloo.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

using offload::CopyKind;

class StandInDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  std::shared_ptr<offload::Device> device_ = open_device(Kind::Gpu, 1);
  offload::OwnedStream stream_{*device_};
  OnDevice memory_{*device_, stream_.get(), std::vector<float>(4096)};
};

TEST_F(StandInDeathTest, RejectsAWrongCurrentDevice) {
  EXPECT_DEATH(open_device(Kind::Gpu, 2)->record(stream_.get()), "not one of the current device");
}

TEST_F(StandInDeathTest, RejectsPageableMemory) {
  float pageable = 0;
  EXPECT_DEATH(device_->copy(stream_.get(), CopyKind::Up, memory_.data(), &pageable, 4),
               "outside one registration");
}

TEST_F(StandInDeathTest, RejectsACopyThatRunsPastItsRegistration) {
  const Pinned page(*device_, 100);
  EXPECT_DEATH(device_->copy(stream_.get(), CopyKind::Down, page.data(), memory_.data(), 8192),
               "outside one registration");
}

TEST_F(StandInDeathTest, RejectsHostAccessToDeviceMemory) {
  EXPECT_DEATH(*memory_.data<volatile float>() = 1, "");
}

TEST_F(StandInDeathTest, RejectsCollectivesThatDiffer) {
  const auto gather_by_rank = [](const World& world) {
    const std::chrono::seconds timeout(60);
    const auto device = open_device(Kind::Gpu, world.rank);
    const auto control = detail::make_gloo_control(world, timeout);
    const auto communicator = detail::make_gpu_communicator(*control, *device, timeout);
    const offload::OwnedStream stream(*device);
    OnDevice whole(*device, stream.get(), std::vector<float>(64));
    communicator->all_reduce(whole.data(), 8 + world.rank, DType::Float32, stream.get());
    whole.read<float>();
  };
  EXPECT_DEATH(on_ranks(2, gather_by_rank), "collectives differ between ranks");
}

TEST(CudaDevice, LeavesTheCurrentDeviceAlone) {
  cudaSetDevice(5);
  const auto device = open_device(Kind::Gpu, 3);
  const offload::OwnedStream stream(*device);
  device->record(stream.get())->synchronize();
  int current = 0;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 5);
}

TEST(CudaDevice, RefusesMoreRanksThanGpusAndTwoRanksOnOne) {
  EXPECT_TRUE(throws<DeviceError>([] { open_device(Kind::Gpu, 8); }, {"one rank for each GPU"}));
  on_ranks(2, [](World world) {
    world.local_rank = 0;
    EXPECT_TRUE(throws<ConfigError>(
        [&] {
          Engine({{"u", {{"t", {4}}}}}, {}, world);
        },
        {"both on the GPU"}));
  });
}

}  // namespace
}  // namespace overspill::test
