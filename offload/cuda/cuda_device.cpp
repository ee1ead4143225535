#include "offload/cuda/cuda_device.h"

#include <cuda_runtime_api.h>
#include <fmt/core.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "kernels/cuda/work.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::offload {
namespace {

/// Linux 6.11 cannot pin more than 2 GiB at once, and drivers have limits of their own. So memory
/// is registered in pieces, and a piece that is refused is halved.
constexpr std::size_t kLargestRegistration = std::size_t{1} << 30;
constexpr std::size_t kLeastRegistration = std::size_t{2} << 20;
constexpr int kOldestArchitecture = 8;

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(fmt::format(
      "CUDA failed while {}: {}. The cause may be any earlier GPU work of this process; "
      "CUDA_LAUNCH_BLOCKING=1 finds it.",
      doing, cudaGetErrorString(status)));
}

/// The current device belongs to the thread, which may be the trainer's.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    if (cudaGetDevice(&previous_) != cudaSuccess) previous_ = index;
    status_ = cudaSetDevice(index);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    // A thread that never chose a device reports 0, and choosing that would put a context there.
    if (previous_ != index_ && has_context(previous_)) cudaSetDevice(previous_);
  }

  cudaError_t status() const { return status_; }

 private:
  static bool has_context(int index) {
    using GetState = int (*)(int, unsigned*, int*);
    static const auto kGetState = [] {
      void* function = nullptr;
      cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &function, 12000,
                                       cudaEnableDefault, nullptr);
      return reinterpret_cast<GetState>(function);
    }();
    unsigned flags = 0;
    int active = 1;
    if (kGetState != nullptr) kGetState(index, &flags, &active);
    return active != 0;
  }

  int index_;
  int previous_ = 0;
  cudaError_t status_;
};

/// An `OnDevice` that throws if the GPU could not be selected. Without the check, the calls that
/// follow would go to some other GPU.
class Selected : OnDevice {
 public:
  explicit Selected(int index) : OnDevice(index) { check(status(), "selecting the GPU"); }
};

class Range {
 public:
  explicit Range(const char* label) { nvtxRangePushA(label); }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() { nvtxRangePop(); }
};

cudaStream_t native(Stream stream) {
  return static_cast<cudaStream_t>(stream.handle);
}

/// Events are recycled, which is safe because a wait binds to the record made before it.
class EventPool {
 public:
  explicit EventPool(int index) : index_(index) {}
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  ~EventPool() {
    const OnDevice scope(index_);
    for (cudaEvent_t event : free_) cudaEventDestroy(event);
  }

  cudaEvent_t take() {
    cudaEvent_t event = nullptr;
    if (const std::lock_guard lock(mutex_); !free_.empty()) {
      event = free_.back();
      free_.pop_back();
      return event;
    }
    // Without BlockingSync, a waiting thread would spin on one of Adam's cores.
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
          "creating an event");
    return event;
  }

  void give_back(cudaEvent_t event) {
    const std::lock_guard lock(mutex_);
    free_.push_back(event);
  }

  int index() const { return index_; }

 private:
  const int index_;
  std::mutex mutex_;
  std::vector<cudaEvent_t> free_;
};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(std::shared_ptr<EventPool> pool)
      : pool_(std::move(pool)), event_(pool_->take()) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { pool_->give_back(event_); }

  void synchronize() override {
    const Selected scope(pool_->index());
    check(cudaEventSynchronize(event_), "running queued work");
  }

  cudaEvent_t get() const { return event_; }

 private:
  std::shared_ptr<EventPool> pool_;
  cudaEvent_t event_;
};

/// Where the pieces of pinned memory start. A copy may not span two.
class Registrations {
 public:
  void add(std::byte* start) {
    const std::lock_guard lock(mutex_);
    starts_.insert(start);
  }

  /// Forgets the pieces that start in `memory`, and returns them.
  std::vector<std::byte*> take(std::span<std::byte> memory) {
    const std::lock_guard lock(mutex_);
    const auto first = starts_.lower_bound(memory.data());
    const auto end = starts_.lower_bound(memory.data() + memory.size());
    std::vector<std::byte*> taken(first, end);
    starts_.erase(first, end);
    return taken;
  }

  /// How many of these bytes come before the next piece.
  std::size_t until_next(const std::byte* address, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto next = starts_.upper_bound(address);
    return next == starts_.end() ? bytes : std::min<std::size_t>(bytes, *next - address);
  }

 private:
  std::mutex mutex_;
  std::set<std::byte*, std::less<>> starts_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, int generation, int revision)
      : index_(index),
        generation_(generation),
        revision_(revision),
        events_(std::make_shared<EventPool>(index)) {}

  DeviceInfo info() override {
    const Selected scope(index_);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    std::array<char, 32> bus{};
    check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), index_), "asking for the PCI address");
    std::string address;
    for (const unsigned char letter : std::string_view(bus.data())) {
      address += static_cast<char>(std::tolower(letter));
    }
    int node = -1;
    if (!(std::ifstream("/sys/bus/pci/devices/" + address + "/numa_node") >> node)) node = -1;
    return {
        fmt::format("cuda:{}", index_), address, node, total, free, false, generation_, revision_};
  }

  std::span<std::byte> allocate(std::size_t bytes) override {
    if (bytes == 0) return {};
    const Selected scope(index_);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw CapacityError(
          fmt::format("cuda:{} has {} free, and the plan needs {}. Lower device_memory.", index_,
                      format_size(info().free_bytes), format_size(bytes)));
    }
    check(status, "allocating memory");
    return {static_cast<std::byte*>(memory), bytes};
  }

  void deallocate(std::span<std::byte> memory) noexcept override {
    const OnDevice scope(index_);
    if (!memory.empty()) cudaFree(memory.data());
  }

  void pin(std::span<std::byte> memory, const Progress& progress) override {
    const Selected scope(index_);
    try {
      for (std::size_t at = 0, piece = kLargestRegistration; at < memory.size();) {
        const std::size_t bytes = std::min(piece, memory.size() - at);
        if (const cudaError_t status =
                cudaHostRegister(&memory[at], bytes, cudaHostRegisterPortable)) {
          cudaGetLastError();
          piece = std::bit_ceil(bytes) / 2;
          if (piece >= kLeastRegistration) continue;
          throw CapacityError(fmt::format(
              "CUDA pinned only {} of {} of host memory, even in small pieces: {}. Lower "
              "host_memory.",
              format_size(at), format_size(memory.size()), cudaGetErrorString(status)));
        }
        registrations_.add(&memory[at]);
        at += bytes;
        if (progress) progress(at, memory.size());
      }
    } catch (...) {
      unpin(memory);
      throw;
    }
  }

  void unpin(std::span<std::byte> memory) noexcept override {
    const OnDevice scope(index_);
    for (std::byte* start : registrations_.take(memory)) cudaHostUnregister(start);
  }

  Stream create_stream() override {
    const Selected scope(index_);
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "asking for stream priorities");
    // The streams have high priority: the engine's kernels are short, and the trainer's next ones
    // wait for them.
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
          "creating a stream");
    return {stream};
  }

  void destroy_stream(Stream stream) noexcept override {
    const OnDevice scope(index_);
    cudaStreamSynchronize(native(stream));
    cudaStreamDestroy(native(stream));
  }

  bool is_immediate(Stream) const override { return false; }

  bool is_capturing(Stream stream) override {
    if (stream.handle == nullptr) return false;  // The default stream cannot be captured.
    const Selected scope(index_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(native(stream), &status), "asking about a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  EventPtr record(Stream stream) override {
    const Selected scope(index_);
    auto event = std::make_shared<CudaEvent>(events_);
    check(cudaEventRecord(event->get(), native(stream)), "recording an event");
    return event;
  }

  void wait(Stream stream, const EventPtr& event) override {
    const Selected scope(index_);
    check(cudaStreamWaitEvent(native(stream), dynamic_cast<const CudaEvent&>(*event).get(), 0),
          "ordering two streams");
  }

  void copy(Stream stream, CopyKind kind, void* to, const void* from, std::size_t bytes) override {
    constexpr std::array kKinds{cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost,
                                cudaMemcpyDeviceToDevice};
    constexpr std::array kLabels{"copy up", "copy down", "copy"};
    const Selected scope(index_);
    const Range range(kLabels.at(static_cast<std::size_t>(kind)));
    for (std::size_t at = 0; at < bytes;) {
      std::byte* target = static_cast<std::byte*>(to) + at;
      const std::byte* source = static_cast<const std::byte*>(from) + at;
      const std::size_t part =
          registrations_.until_next(kind == CopyKind::Up ? source : target, bytes - at);
      check(cudaMemcpyAsync(target, source, part, kKinds.at(static_cast<std::size_t>(kind)),
                            native(stream)),
            "queueing a copy");
      at += part;
    }
  }

  void launch(Stream stream, const char* label, std::function<void(void*)> work) override {
    const Selected scope(index_);
    const Range range(label);
    work(stream.handle);
  }

  void pause(Stream stream, std::chrono::microseconds duration) override {
    const Selected scope(index_);
    const cudaHostFn_t sleep = [](void* owned) {
      const std::unique_ptr<std::chrono::microseconds> time(
          static_cast<std::chrono::microseconds*>(owned));
      std::this_thread::sleep_for(*time);
    };
    auto time = std::make_unique<std::chrono::microseconds>(duration);
    check(cudaLaunchHostFunc(native(stream), sleep, time.get()), "pausing a stream");
    static_cast<void>(time.release());
  }

 private:
  int index_;
  int generation_;
  int revision_;
  std::shared_ptr<EventPool> events_;
  Registrations registrations_;
};

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int driver_version() {
  int version = 0;  // Also CUDA's answer when there is no driver.
  cudaDriverGetVersion(&version);
  return version;
}

std::string both_versions() {
  const int driver = driver_version();
  return fmt::format("Overspill was built with CUDA {}, and {}", version_text(CUDART_VERSION),
                     driver == 0 ? "no NVIDIA driver is installed"
                                 : "the driver supports CUDA " + version_text(driver));
}

[[noreturn]] void refuse_driver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  constexpr const char* kLeast = kMajor == 12 ? "525" : kMajor == 13 ? "580" : nullptr;
  const bool wheel_would_do = driver_version() >= 12000;
  throw ConfigError(fmt::format(
      "{}. Install a driver for CUDA {}{}{}.", both_versions(), kMajor,
      kLeast != nullptr ? fmt::format(" ({} or newer)", kLeast) : "",
      wheel_would_do ? ", or use the wheel of scripts/wheel, which is built with CUDA 12" : ""));
}

void load_kernels(int index, int major) {
  const Selected scope(index);
  const auto status = static_cast<cudaError_t>(kernels::cuda::load_kernels());
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction &&
      status != cudaErrorUnsupportedPtxVersion && status != cudaErrorJitCompilerNotFound) {
    return check(status, "loading the engine's kernels");
  }
  cudaGetLastError();
  throw DeviceError(fmt::format(
      "The engine's kernels cannot be loaded on cuda:{}, of compute capability {}.x: {}. {}. "
      "Update the driver, or build with a toolkit that knows this GPU, as scripts/wheel does.",
      index, major, cudaGetErrorString(status), both_versions()));
}

}  // namespace

int count_cuda_devices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    cudaGetLastError();
    if (status == cudaErrorInsufficientDriver) refuse_driver();
    throw ConfigError(
        fmt::format("CUDA finds no usable GPU ({}). Check the driver with nvidia-smi, and "
                    "CUDA_VISIBLE_DEVICES.",
                    cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)));
  }
  return count;
}

int current_cuda_device() {
  int index = 0;
  check(cudaGetDevice(&index), "asking for the current GPU");
  return index;
}

std::shared_ptr<Device> make_cuda_device(int index) {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index),
        "asking for the GPU's kind");
  if (major < kOldestArchitecture) {
    throw DeviceError(
        fmt::format("cuda:{} has compute capability {}.x, and 8.0 or newer is needed. Set "
                    "device=cpu to go without.",
                    index, major));
  }
  load_kernels(index, major);
  static std::once_flag nvtx_started;  // Its lazy start is a data race.
  std::call_once(nvtx_started, [] { nvtxInitialize(nullptr); });
  int minor = 0;
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index),
        "asking for the compute capability");
  return std::make_shared<CudaDevice>(index, major, minor);
}

}  // namespace overspill::offload
