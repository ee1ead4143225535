// The stand-in is worth something only if it does reject mistakes.

#include <cuda_runtime_api.h>

#include "src/comm/gloo.h"
#include "tests/cpp/standin/nccl.h"
#include "tests/cpp/standin/pretend_gpu.h"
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
    control->exchange("");
    communicator->all_reduce(whole.data(), 8 + world.rank, DType::Float32, stream.get());
    whole.read<float>();
  };
  EXPECT_DEATH(on_ranks(2, gather_by_rank), "collectives differ between ranks");
}

TEST_F(StandInDeathTest, RejectsCommunicatorsThatOverlap) {
  const auto on_two_streams = [&] {
    const offload::OwnedStream second(*device_);
    for (const Stream stream : {stream_.get(), second.get()}) {
      device_->launch(stream, "test", [&](void* native) {
        nccl::UniqueId id{};
        nccl::Comm* comm = nullptr;
        nccl::Config config;
        nccl::Result state = nccl::Result::Success;
        standin::ncclGetUniqueId(&id);
        standin::ncclCommInitRankConfig(&comm, 1, id, 0, &config);
        standin::ncclAllReduce(memory_.data(), memory_.data(), 8, nccl::DataType::Float32,
                               nccl::Reduction::Sum, comm, native);
        standin::ncclCommGetAsyncError(comm, &state);
      });
    }
    device_->record(second.get())->synchronize();
  };
  EXPECT_DEATH(on_two_streams(), "two communicators overlap");
}

TEST(StandIn, RunsQueuedWorkBeforeItFreesPinsOrOverfillsAStream) {
  const standin::Misbehaviour watched;
  const auto device = open_device(Kind::Gpu, 1);
  const auto other = open_device(Kind::Gpu, 2);
  std::atomic<int> ran = 0;
  const offload::OwnedStream stream(*device);
  const auto queue = [&] { run_in_stream(*device, stream.get(), [&] { ++ran; }); };
  queue();
  const std::span<std::byte> memory = device->allocate(8);
  EXPECT_EQ(ran, 0);
  device->deallocate(memory);
  EXPECT_EQ(ran, 1);
  queue();
  const Pinned page(*other, 8);
  EXPECT_EQ(ran, 2);
  for (std::size_t i = 0; i <= standin::kStreamEntries; ++i) queue();
  EXPECT_EQ(ran, 2 + standin::kStreamEntries);
  EXPECT_EQ(watched.full_streams(), 1);
}

TEST(CudaDevice, IsTheOneThatWasNamedOrSelected) {
  const ModelSpec model{{"u", {{"t", {4}}}}};
  cudaSetDevice(3);
  EXPECT_EQ(Engine(model, {}).plan().device, "cuda:3");
  EXPECT_EQ(Engine(model, {.gpu = 1}).plan().device, "cuda:1");
  EXPECT_TRUE(throws<ConfigError>([&] { Engine(model, {.gpu = 8}); }, {"no cuda:8"}));
  const standin::Misbehaviour old_driver(standin::Mishap::Fails, "cudaGetDeviceCount");
  EXPECT_TRUE(throws<ConfigError>([&] { Engine(model, {.gpu = 1}); }, {"a pretended error"}));
  cudaSetDevice(0);
}

TEST(CudaDevice, EveryLinkIsProbed) {
  const standin::Misbehaviour last_gpu(standin::Mishap::None, "", 1, standin::kGpus - 1);
  EXPECT_EQ(probe({}, Effort::Quick).machine.gpus, standin::kGpus);
  EXPECT_EQ(last_gpu.calls()["cudaMemcpyAsync"], 33);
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

TEST(Nccl, TimesItsFabricOnEveryRank) {
  on_ranks(3, [](const World& world) {
    const std::chrono::seconds timeout(60);
    const auto device = open_device(Kind::Gpu, world.rank);
    const auto control = detail::make_gloo_control(world, timeout);
    const std::span<std::byte> memory = device->allocate(4096);
    EXPECT_GT(detail::make_gpu_communicator(*control, *device, timeout)->measure_bandwidth(memory),
              0);
    device->deallocate(memory);
  });
}

TEST(CudaDevice, RefusesCallsOnAStreamThatIsBeingCaptured) {
  const auto device = open_device(Kind::Gpu, 0);
  const offload::OwnedStream stream(*device);
  auto* const native = static_cast<cudaStream_t>(stream.get().handle);
  Engine engine({{"u", {{"t", {4}}}}}, {.gpu = 0});
  engine.load_weights([](auto...) {});
  cudaStreamBeginCapture(native, cudaStreamCaptureModeThreadLocal);
  EXPECT_TRUE(throws<UsageError>([&] { engine.fetch(0, stream.get()); }, {"CUDA graph"}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.gradients(0, stream.get()); }, {"CUDA graph"}));
  EXPECT_TRUE(throws<UsageError>([&] { engine.step({}, stream.get()); }, {"CUDA graph"}));
  cudaStreamEndCapture(native, nullptr);
  EXPECT_EQ(engine.fetch(0, stream.get()).tensors().size(), 1);
  engine.close();
}

TEST(CudaDevice, CountsPinningAsTheSecondHalfOfTheWait) {
  std::vector<double> shares;
  Config config{.optimizer = Tier::Host};
  config.on_pinning = [&](double done, double total) { shares.push_back(done / total); };
  const Engine engine({{"u", {{"t", {4}}}}}, config);
  EXPECT_EQ(shares, (std::vector{0.5, 1.0}));
}

}  // namespace
}  // namespace overspill::test
