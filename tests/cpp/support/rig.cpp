#include "tests/cpp/support/rig.h"

#include <cstring>
#include <thread>

#include "offload/cpu/cpu_device.h"
#include "tests/cpp/support/hostile_device.h"

#ifdef OVERSPILL_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#ifdef __SANITIZE_THREAD__
// It cannot see how TBB's prebuilt library orders its own allocations.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libtbb.so\n";
}
#endif

namespace overspill::test {

std::string kind_name(const testing::TestParamInfo<Kind>& info) {
  return std::array{"Cpu", "Hostile", "Gpu"}.at(static_cast<std::size_t>(info.param));
}

std::shared_ptr<offload::Device> open_device(Kind kind, int rank, unsigned seed) {
  if (kind == Kind::Gpu) return detail::open_gpu(rank);
  return kind == Kind::Cpu ? offload::make_cpu_device() : make_hostile_device(seed * 8 + rank);
}

std::string why_unavailable(Kind kind, int ranks) {
  if (kind != Kind::Gpu) return "";
  try {
    if (detail::open_gpu(ranks - 1)->info().name == "cuda:" + std::to_string(ranks - 1)) return "";
    return "This machine has only one GPU.";
  } catch (const Error& error) {
    return error.what();
  }
}

void run_in_stream(offload::Device& device, Stream stream, std::function<void()> work) {
#ifdef OVERSPILL_WITH_CUDA
  if (!device.info().uses_host_memory) {
    return device.launch(stream, "test", [&](void* native) {
      const cudaHostFn_t call = [](void* owned) {
        (*std::unique_ptr<std::function<void()>>(static_cast<std::function<void()>*>(owned)))();
      };
      auto owned = std::make_unique<std::function<void()>>(std::move(work));
      if (cudaLaunchHostFunc(static_cast<cudaStream_t>(native), call, owned.get()) != cudaSuccess) {
        throw DeviceError("CUDA did not take the trainer's own work.");
      }
      static_cast<void>(owned.release());
    });
  }
#endif
  device.launch(stream, "test", [work = std::move(work)](void*) { work(); });
}

OnDevice::OnDevice(offload::Device& device, Stream stream, std::span<const std::byte> bytes)
    : device_(device),
      stream_(stream),
      mirror_(device, bytes.size()),
      memory_(device.allocate(bytes.size())) {
  std::copy(bytes.begin(), bytes.end(), mirror_.data());
  device.copy(stream, offload::CopyKind::Up, memory_.data(), mirror_.data(), bytes.size());
  device.record(stream)->synchronize();
}

void OnDevice::download() {
  device_.copy(stream_, offload::CopyKind::Down, mirror_.data(), memory_.data(), memory_.size());
  device_.record(stream_)->synchronize();
}

Scratch::Scratch() {
  std::string name = std::filesystem::current_path() / "scratch with spaces XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw Error("Cannot make " + name);
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::vector<std::string> try_on_ranks(int ranks, const std::function<void(const World&)>& body) {
  const Scratch place;
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body({rank, ranks, rank, Rendezvous::in_directory(place.path())});
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

void on_ranks(int ranks, const std::function<void(const World&)>& body) {
  EXPECT_EQ(try_on_ranks(ranks, body), std::vector<std::string>(ranks));
}

}  // namespace overspill::test
