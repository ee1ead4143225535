#pragma once

// What the stand-ins for the CUDA runtime and NCCL share. Each pretend GPU runs its streams on a
// hostile device. A call that the real library forbids, or would punish later, aborts the program
// with "stand-in:" and the reason.

#include <cuda_runtime_api.h>

#include <functional>

namespace overspill::standin {

inline constexpr int kGpus = 8;

[[noreturn]] void reject(const char* reason);

inline void require(bool holds, const char* reason) {
  if (!holds) reject(reason);
}

int current_gpu();

/// Queues work on a stream, which must be one of the current GPU.
void enqueue(cudaStream_t stream, std::function<void()> work);

/// Device addresses fault on the host. This gives one that works, for the current GPU's memory.
void* reach_bytes(const void* address, std::size_t bytes);

template <typename T>
T* reach(T* address, std::size_t bytes) {
  return static_cast<T*>(reach_bytes(address, bytes));
}

}  // namespace overspill::standin
