#pragma once

// What the stand-ins for the CUDA runtime and NCCL share. Each pretend GPU runs its streams on a
// hostile device. A call that the real library forbids, or would punish later, aborts the program
// with "stand-in:" and the reason. As on a real GPU, a call blocks while its stream is full,
// freeing waits for all work on that GPU, and pinning for all work on every GPU.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#include "tests/cpp/standin/misbehaviour.h"

namespace overspill::standin {

inline constexpr int kGpus = 8;
inline constexpr std::size_t kStreamEntries = 1024;

[[noreturn]] void reject(const char* reason);

inline void require(bool holds, const char* reason) {
  if (!holds) reject(reason);
}

int current_gpu();

/// What the driver is like. A test that changes it puts it back.
struct Driver {
  int version = CUDART_VERSION;
  bool compiles_ptx = true;  ///< The pretend GPUs have no machine code.
  std::size_t largest_registration = SIZE_MAX;
  std::size_t pinnable_bytes = SIZE_MAX;
};

Driver& driver();

/// Kernels must be loaded on a GPU before their first launch there.
cudaError_t load_kernels();

/// Makes a GPU the current one for a while, as NCCL does for itself.
class OnGpu {
 public:
  explicit OnGpu(int index);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  int previous_;
};

/// Queues work on a stream, which must be one of the current GPU.
void enqueue(cudaStream_t stream, std::function<void()> work);

/// The same for a copy or a kernel, which may fail or hang, and is dropped if its GPU is spoiled.
cudaError_t enqueue(const char* call, cudaStream_t stream, std::function<void()> work);

/// Device addresses fault on the host. This gives one that works, for the current GPU's memory.
void* reach_bytes(const void* address, std::size_t bytes);

template <typename T>
T* reach(T* address, std::size_t bytes) {
  return static_cast<T*>(reach_bytes(address, bytes));
}

}  // namespace overspill::standin
