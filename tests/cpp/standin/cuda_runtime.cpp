#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "tests/cpp/standin/pretend_gpu.h"
#include "tests/cpp/support/hostile_device.h"

struct CUstream_st {
  int gpu;
  overspill::Stream stream;
  std::shared_ptr<std::atomic<std::size_t>> entries = std::make_shared<std::atomic<std::size_t>>();
  std::atomic<bool> capturing = false;
};

struct CUevent_st {
  int gpu;
  unsigned flags;
  overspill::offload::EventPtr last;
};

namespace overspill::standin {
namespace {

constexpr std::size_t kMemoryBytes = std::size_t{1} << 30;

struct Range {
  std::size_t bytes = 0;
  int gpu = 0;
  std::byte* alias = nullptr;
};

using Ranges = std::map<const std::byte*, Range>;

struct Gpu {
  std::shared_ptr<offload::Device> device;
  cudaStream_t legacy_stream = nullptr;
  std::size_t used = 0;
  std::atomic<bool> has_kernels = false;
};

struct Machine {
  std::mutex mutex;
  std::array<Gpu, kGpus> gpus;
  std::set<cudaStream_t> streams;
  Ranges allocations;
  Ranges registrations;
};

thread_local int current = 0;

Machine& machine() {
  static auto& only = *new Machine;  // Outlives every static destructor, as a driver does.
  return only;
}

Gpu& gpu(int index) {
  const std::lock_guard lock(machine().mutex);
  Gpu& chosen = machine().gpus.at(index);
  if (!chosen.device) {
    chosen.device = test::make_hostile_device(index);
    chosen.legacy_stream = new CUstream_st{index, chosen.device->create_stream()};
    machine().streams.insert(chosen.legacy_stream);
  }
  return chosen;
}

/// What the call returns if it is not to succeed.
cudaError_t trouble(const char* call, int index = current) {
  constexpr std::array kErrors{cudaSuccess, cudaErrorUnknown, cudaErrorIllegalAddress, cudaSuccess};
  return kErrors.at(static_cast<std::size_t>(mishap_of(call, index)));
}

/// Takes a place in the stream, and first waits for one if there is none.
Stream entry_in(cudaStream_t stream) {
  if (stream == nullptr) stream = gpu(current).legacy_stream;
  require(stream->gpu == current, "the stream is not one of the current device");
  require(!stream->capturing, "work that would go into a CUDA graph");
  offload::Device& device = *gpu(current).device;
  if (++*stream->entries > kStreamEntries) {
    note_full_stream();
    device.record(stream->stream)->synchronize();
  }
  device.launch(stream->stream, "", [entries = stream->entries](void*) { --*entries; });
  return stream->stream;
}

void finish_all_work(int index) {
  std::vector<offload::EventPtr> ends;
  {
    const std::lock_guard lock(machine().mutex);
    for (cudaStream_t stream : machine().streams) {
      if (index != kAnyGpu && stream->gpu != index) continue;
      ends.push_back(machine().gpus.at(stream->gpu).device->record(stream->stream));
    }
  }
  for (const offload::EventPtr& end : ends) end->synchronize();
}

/// The one range that holds all of these bytes, if there is one.
Ranges::const_iterator holder(const Ranges& ranges, const void* address, std::size_t bytes) {
  const auto* start = static_cast<const std::byte*>(address);
  auto range = ranges.upper_bound(start);
  if (range == ranges.begin()) return ranges.end();
  --range;
  return start + bytes <= range->first + range->second.bytes ? range : ranges.end();
}

void require_pinned(const void* address, std::size_t bytes) {
  const std::lock_guard lock(machine().mutex);
  require(holder(machine().registrations, address, bytes) != machine().registrations.end(),
          "an asynchronous copy touches host memory outside one registration");
}

int context_state(int index, unsigned*, int* active) {
  const std::lock_guard lock(machine().mutex);
  *active = machine().gpus.at(index).device ? 1 : 0;
  return 0;
}

}  // namespace

void reject(const char* reason) {
  std::fprintf(stderr, "stand-in: %s\n", reason);
  std::abort();
}

int current_gpu() {
  return current;
}

Driver& driver() {
  static Driver only;
  return only;
}

cudaError_t load_kernels() {
  if (const cudaError_t error = trouble("cudaFuncGetAttributes")) return error;
  if (!driver().compiles_ptx) return cudaErrorUnsupportedPtxVersion;
  gpu(current).has_kernels = true;
  return cudaSuccess;
}

OnGpu::OnGpu(int index) : previous_(std::exchange(current, index)) {}

OnGpu::~OnGpu() {
  current = previous_;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  gpu(current).device->launch(entry_in(stream), "", [work = std::move(work)](void*) { work(); });
}

cudaError_t enqueue(const char* call, cudaStream_t stream, std::function<void()> work) {
  require(gpu(current).has_kernels || std::strcmp(call, "kernel") != 0,
          "a first launch, which would wait for running kernels");
  const Mishap mishap = mishap_of(call, current);
  if (mishap == Mishap::Fails) return cudaErrorUnknown;
  if (mishap == Mishap::Sticks) return cudaErrorIllegalAddress;
  enqueue(stream, [mishap, index = current, work = std::move(work)] {
    if (mishap == Mishap::Hangs) hang();
    if (!is_spoiled(index)) work();
  });
  return cudaSuccess;
}

void* reach_bytes(const void* address, std::size_t bytes) {
  if (address == nullptr) return nullptr;
  const std::lock_guard lock(machine().mutex);
  const auto range = holder(machine().allocations, address, bytes);
  require(range != machine().allocations.end(), "device work touches memory outside an allocation");
  require(range->second.gpu == current, "the memory is not on the current device");
  return range->second.alias + (static_cast<const std::byte*>(address) - range->first);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "a pretended error";
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver().version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (const cudaError_t error = trouble(__func__)) return error;
  if (driver().version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  if (const cudaError_t error = trouble(__func__)) return error;
  *index = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (const cudaError_t error = trouble(__func__, index)) return error;
  gpu(current = index);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  if (const cudaError_t error = trouble(__func__)) return error;
  *function = reinterpret_cast<void*>(&context_state);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (const cudaError_t error = trouble(__func__)) return error;
  const bool major = attribute == cudaDevAttrComputeCapabilityMajor;
  require(major || attribute == cudaDevAttrComputeCapabilityMinor,
          "an attribute that is not pretended");
  *value = major ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index) {
  if (const cudaError_t error = trouble(__func__)) return error;
  std::snprintf(text, length, "FFFF:%02X:00.0", index);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  if (const cudaError_t error = trouble(__func__)) return error;
  const std::lock_guard lock(machine().mutex);
  *total = kMemoryBytes;
  *free = kMemoryBytes - machine().gpus.at(current).used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  if (const cudaError_t error = trouble(__func__)) return error;
  const std::lock_guard lock(machine().mutex);
  std::size_t& used = machine().gpus.at(current).used;
  if (bytes > kMemoryBytes - used) return cudaErrorMemoryAllocation;
  used += bytes;
  const auto map = [&](int access) {
    return mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  *memory = map(PROT_NONE);
  auto* alias = static_cast<std::byte*>(std::memset(map(PROT_READ | PROT_WRITE), 0xff, bytes));
  machine().allocations[static_cast<std::byte*>(*memory)] = {bytes, current, alias};
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  finish_all_work([&] {
    const std::lock_guard lock(machine().mutex);
    const auto range = machine().allocations.find(static_cast<std::byte*>(memory));
    require(range != machine().allocations.end(), "cudaFree of something that was not allocated");
    return range->second.gpu;
  }());
  const std::lock_guard lock(machine().mutex);
  const auto range = machine().allocations.extract(static_cast<std::byte*>(memory));
  const auto [bytes, owner, alias] = range.mapped();
  machine().gpus.at(owner).used -= bytes;
  munmap(memory, bytes);
  munmap(alias, bytes);
  return trouble(__func__);
}

cudaError_t cudaHostRegister(void* memory, std::size_t bytes, unsigned) {
  if (const cudaError_t error = trouble(__func__)) return error;
  const auto* start = static_cast<std::byte*>(memory);
  require((reinterpret_cast<std::uintptr_t>(start) | bytes) % getpagesize() == 0,
          "a registration of part of a page");
  finish_all_work(kAnyGpu);
  const std::lock_guard lock(machine().mutex);
  Ranges& known = machine().registrations;
  require(holder(known, start, 1) == known.end() &&
              known.lower_bound(start) == known.lower_bound(start + bytes),
          "registrations overlap");
  std::size_t pinned = bytes;
  for (const auto& registration : known) pinned += registration.second.bytes;
  if (bytes > driver().largest_registration) return cudaErrorInvalidValue;
  if (pinned > driver().pinnable_bytes) return cudaErrorMemoryAllocation;
  known[start] = {bytes};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  finish_all_work(kAnyGpu);
  const std::lock_guard lock(machine().mutex);
  require(machine().registrations.erase(static_cast<std::byte*>(memory)) == 1,
          "not the start of a registration");
  return trouble(__func__);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  if (const cudaError_t error = trouble(__func__)) return error;
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  if (const cudaError_t error = trouble(__func__)) return error;
  require(flags == cudaStreamNonBlocking, "a stream that would wait for the default stream");
  *stream = new CUstream_st{current, gpu(current).device->create_stream()};
  const std::lock_guard lock(machine().mutex);
  machine().streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t*) {
  stream->capturing = false;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (const cudaError_t error = trouble(__func__)) return error;
  *status = stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// These two work from any current device.

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream == nullptr) stream = gpu(current).legacy_stream;
  gpu(stream->gpu).device->record(stream->stream)->synchronize();
  return trouble(__func__, stream->gpu);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  {
    const std::lock_guard lock(machine().mutex);
    machine().streams.erase(stream);
  }
  gpu(stream->gpu).device->destroy_stream(stream->stream);
  delete stream;
  return trouble(__func__);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (const cudaError_t error = trouble(__func__)) return error;
  *event = new CUevent_st{current, flags, nullptr};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return trouble(__func__);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (const cudaError_t error = trouble(__func__)) return error;
  require(event->gpu == current, "the event is not one of the current device");
  event->last = gpu(current).device->record(entry_in(stream));
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  require((event->flags & cudaEventBlockingSync) != 0, "a wait that would spin on a core");
  if (event->last) event->last->synchronize();
  return trouble(__func__, event->gpu);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (const cudaError_t error = trouble(__func__)) return error;
  require(event->gpu == current, "the event is not one of the current device");
  if (event->last) gpu(current).device->wait(entry_in(stream), event->last);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const void* host = nullptr;
  if (kind == cudaMemcpyHostToDevice) host = from;
  if (kind == cudaMemcpyDeviceToHost) host = to;
  if (host != nullptr) require_pinned(host, bytes);
  return enqueue(__func__, stream,
                 [to = to == host ? to : reach(to, bytes),
                  from = from == host ? from : reach(from, bytes), host, bytes] {
                   if (host != nullptr) require_pinned(host, bytes);
                   std::memcpy(to, from, bytes);
                 });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  if (const cudaError_t error = trouble(__func__)) return error;
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace overspill::standin
