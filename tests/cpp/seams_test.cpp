// The contracts of Device and Communicator, on every implementation.

#include <dlfcn.h>

#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>

#include "offload/cpu/cpu_device.h"
#include "src/comm/gloo.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

using offload::CopyKind;
using offload::OwnedStream;

constexpr std::chrono::milliseconds kPause{20};

class DeviceContract : public testing::TestWithParam<Kind> {
 protected:
  void SetUp() override {
    SKIP_UNLESS_AVAILABLE(GetParam(), 1);
    device_ = open_device(GetParam());
  }

  std::shared_ptr<offload::Device> device_;
};

TEST_P(DeviceContract, CopiesRunInOrderAndReadTheHostWhenTheyRun) {
  const OwnedStream stream(*device_);
  OnDevice memory(*device_, stream.get(), std::vector<int>{0, 0, 0});
  const Pinned host(*device_, sizeof(int));
  device_->pause(stream.get(), kPause);
  run_in_stream(*device_, stream.get(), [&] { *host.data<int>() = 7; });
  device_->copy(stream.get(), CopyKind::Up, memory.data(), host.data(), sizeof(int));
  device_->copy(stream.get(), CopyKind::WithinDevice, memory.data<int>() + 2, memory.data(),
                sizeof(int));
  EXPECT_EQ(memory.read<int>(), (std::vector{7, 0, 7}));
}

TEST_P(DeviceContract, AnEventOrdersTwoStreamsEvenAfterItIsDropped) {
  const OwnedStream producer(*device_);
  const OwnedStream consumer(*device_);
  OnDevice memory(*device_, consumer.get(), std::vector<int>{0});
  const Pinned host(*device_, sizeof(int));
  *host.data<int>() = 7;
  device_->pause(producer.get(), kPause);
  device_->copy(producer.get(), CopyKind::Up, memory.data(), host.data(), sizeof(int));
  device_->wait(consumer.get(), device_->record(producer.get()));
  const OwnedStream idle(*device_);
  device_->record(idle.get())->synchronize();
  EXPECT_EQ(memory.read<int>()[0], 7);
}

TEST_P(DeviceContract, AnyThreadMayWaitAndDestroyingAStreamFinishesIt) {
  std::atomic<int> done = 0;
  {
    const OwnedStream stream(*device_);
    device_->pause(stream.get(), kPause);
    run_in_stream(*device_, stream.get(), [&] { ++done; });
    std::jthread([&] { device_->record(stream.get())->synchronize(); }).join();
    EXPECT_EQ(done, 1);
    device_->pause(stream.get(), kPause);
    run_in_stream(*device_, stream.get(), [&] { ++done; });
  }
  EXPECT_EQ(done, 2);
}

INSTANTIATE_TEST_SUITE_P(On, DeviceContract, kEveryKind, kind_name);

TEST(CpuDevice, EnforcesItsCapacity) {
  const auto device = offload::make_cpu_device(10000);
  const std::span<std::byte> first = device->allocate(6000);
  EXPECT_TRUE(throws<CapacityError>([&] { device->allocate(4001); }, {"4 kB free"}));
  device->deallocate(first);
  EXPECT_EQ(device->info().free_bytes, 10000);
}

TEST(CpuDevice, AFailureSpoilsLaterWork) {
  const auto device = offload::make_cpu_device();
  const OwnedStream stream(*device);
  bool ran = false;
  run_in_stream(*device, stream.get(), [] { throw DeviceError("first"); });
  run_in_stream(*device, stream.get(), [&] { ran = true; });
  EXPECT_TRUE(throws<DeviceError>([&] { device->record(stream.get())->synchronize(); }, {"first"}));
  EXPECT_FALSE(ran);
}

TEST(HostileDevice, RunsNothingThatIsNotWaitedFor) {
  const auto device = open_device(Kind::Hostile);
  const OwnedStream producer(*device);
  const OwnedStream consumer(*device);
  OnDevice memory(*device, consumer.get(), std::vector<float>{1});
  device->discard(consumer.get(), {memory.data<std::byte>(), sizeof(float)});
  run_in_stream(*device, producer.get(), [&] { *memory.data<float>() = 7; });
  EXPECT_TRUE(std::isnan(memory.read<float>()[0]));
  device->wait(consumer.get(), device->record(producer.get()));
  EXPECT_EQ(memory.read<float>()[0], 7);
}

class CommunicatorContract : public testing::TestWithParam<Kind> {};

template <typename T>
void check_collectives(detail::Communicator& communicator, detail::Control& control,
                       offload::Device& device, const World& world, std::size_t count) {
  const auto value = [](std::size_t i, int rank) { return static_cast<float>(i % 29 + rank * 3); };
  const auto narrow = [](float wide) {
    if constexpr (std::is_same_v<T, float>)
      return wide;
    else
      return BFloat16::from(wide);
  };
  std::vector<T> mine(count * world.size);
  for (std::size_t i = 0; i < mine.size(); ++i) mine[i] = narrow(value(i, world.rank));
  const std::size_t own = count * world.rank;
  const OwnedStream stream(device);
  OnDevice gathered(device, stream.get(), mine);
  OnDevice copied(device, stream.get(), mine);
  OnDevice scattered(device, stream.get(), mine);
  OnDevice reduced(device, stream.get(), mine);
  control.exchange("");  // A rank that still pinned memory would wait for the others' collectives.
  communicator.all_gather(gathered.data<T>() + own, gathered.data(), count, dtype_of<T>,
                          stream.get());
  communicator.all_gather(reduced.data<T>() + own, copied.data(), count, dtype_of<T>, stream.get());
  communicator.reduce_scatter(scattered.data(), count, dtype_of<T>, stream.get());
  communicator.all_reduce(reduced.data(), count, dtype_of<T>, stream.get());

  const std::array got{gathered.read<T>(), copied.read<T>(), scattered.read<T>(),
                       reduced.read<T>()};
  communicator.check();
  for (std::size_t i = 0; i < mine.size(); ++i) {
    const int owner = static_cast<int>(i / count);
    float sum = 0;
    for (int rank = 0; rank < world.size; ++rank) sum += value(i, rank);
    ASSERT_EQ(static_cast<float>(got[0][i]), value(i, owner));
    ASSERT_EQ(static_cast<float>(got[1][i]), value(i, owner));
    ASSERT_TRUE(owner != world.rank || static_cast<float>(got[2][i]) == sum);
    ASSERT_EQ(static_cast<float>(got[3][i]), sum);
  }
}

TEST_P(CommunicatorContract, GathersAndSums) {
  for (const int ranks : {1, 2, 3}) {
    // NCCL runs on a single GPU too, so that much is checked wherever there is one.
    if (ranks == 1 && GetParam() != Kind::Gpu) continue;
    SKIP_UNLESS_AVAILABLE(GetParam(), ranks);
    if (GetParam() == Kind::Gpu && dlopen("libnccl.so.2", RTLD_LAZY) == nullptr) {
      GTEST_SKIP() << "This machine has no NCCL.";
    }
    on_ranks(ranks, [](const World& world) {
      const std::chrono::seconds timeout(120);
      const auto device = open_device(GetParam(), world.rank);
      const auto control = detail::make_gloo_control(world, timeout);
      const auto communicator = GetParam() == Kind::Gpu
                                    ? detail::make_gpu_communicator(*control, *device, timeout)
                                    : detail::make_gloo_communicator(*control, *device, timeout);
      check_collectives<float>(*communicator, *control, *device, world, 270001);
      check_collectives<BFloat16>(*communicator, *control, *device, world, 7);
      communicator->finish();
      control->exchange("");
    });
  }
}

INSTANTIATE_TEST_SUITE_P(On, CommunicatorContract, kEveryKind, kind_name);

TEST(Control, ExchangesMessagesOfAnyLength) {
  on_ranks(3, [](const World& world) {
    const auto control = detail::make_gloo_control(world, std::chrono::seconds(120));
    const std::vector<std::string> messages{"", std::string("a\0b", 3), std::string(100000, 'x')};
    EXPECT_EQ(control->exchange(messages[world.rank]), messages);
    control->exchange("");
  });
}

}  // namespace
}  // namespace overspill::test
