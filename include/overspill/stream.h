#pragma once

namespace overspill {

/// The queue on which the trainer computes. On a GPU the handle is a `cudaStream_t`, and null is
/// CUDA's default stream. On the CPU device null means the calling thread.
struct Stream {
  void* handle = nullptr;
};

}  // namespace overspill
