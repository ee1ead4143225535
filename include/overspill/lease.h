#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "overspill/dtype.h"
#include "overspill/error.h"

namespace overspill {

/// One tensor in device memory, contiguous and aligned to 256 bytes.
struct DeviceTensor {
  void* data = nullptr;
  std::size_t elements = 0;  ///< As `TensorSpec::elements` counts them.
  DType dtype = DType::Float32;
};

/// Device memory that the engine lends for one unit. It is ready for work queued on the stream
/// that the lease was taken with, and goes back after all that was queued there before `release`
/// or the destructor. No pointer may be used later, on another stream, or after the engine closes.
///
/// Every lease points into `Engine::device_memory`, which never moves. Weights that live whole on
/// the device have the same address at every fetch. Other weights are in one of up to four slots,
/// and gradients in one of up to two slots or at their place on the device. Even at a fixed
/// address, the contents are valid only during the lease, since the fetch is what waits for the
/// last update.
///
/// The engine's calls cannot be captured in a CUDA graph, since a replay would skip their waits.
/// Your own work on a lease can be, as follows. This has not been run on a GPU.
/// - Take the leases, and look for a graph under their addresses. A unit needs at most a few.
/// - If there is none, capture one with `cudaStreamCaptureModeThreadLocal`. The global mode can
///   forbid the calls that the engine's threads make meanwhile.
/// - Launch the graph on the leases' stream, and only then release or submit them. Call
///   `Gradients::get` for each tensor on every replay too, since that marks it as written.
class Lease {
 public:
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  Lease(Lease&& other) noexcept { *this = std::move(other); }
  Lease& operator=(Lease&& other) noexcept {
    if (this != &other) {
      release();
      tensors_ = std::exchange(other.tensors_, {});
      give_back_ = std::exchange(other.give_back_, nullptr);
    }
    return *this;
  }
  ~Lease() { release(); }

  /// In the order of `UnitSpec::tensors`.
  std::span<const DeviceTensor> tensors() const { return tensors_; }

  void release() noexcept {
    tensors_.clear();
    if (give_back_) std::exchange(give_back_, nullptr)();
  }

 protected:
  Lease(std::vector<DeviceTensor> tensors, std::function<void()> give_back)
      : tensors_(std::move(tensors)), give_back_(std::move(give_back)) {}

  template <Element T>
  std::span<T> typed(std::size_t index) const {
    if (index >= tensors_.size() || tensors_[index].data == nullptr) {
      throw UsageError("The lease holds no tensor " + std::to_string(index) +
                       ": it was given back, the index is too large, or the tensor is frozen.");
    }
    const DeviceTensor& tensor = tensors_[index];
    if (tensor.dtype != dtype_of<T>) {
      throw UsageError("Tensor " + std::to_string(index) + " of the lease is " +
                       name_of(tensor.dtype) + ", not " + name_of(dtype_of<T>) + ".");
    }
    return {static_cast<T*>(tensor.data), tensor.elements};
  }

 private:
  std::vector<DeviceTensor> tensors_;
  std::function<void()> give_back_;
};

/// A unit's weights, whole, to read.
class Weights : public Lease {
 public:
  template <Element T>
  std::span<const T> get(std::size_t index) const {
    return typed<T>(index);
  }

 private:
  friend class Engine;
  using Lease::Lease;
};

/// Memory for a unit's gradients, with undefined contents. It is in the tensors' own dtypes, or
/// in fp32 with `reduce_dtype` set so. A lease that is dropped and not submitted changes nothing.
class Gradients : public Lease {
 public:
  /// Overwrite all of it. A tensor that you never ask for has no gradient in this submission.
  template <Element T>
  std::span<T> get(std::size_t index) {
    const std::span<T> memory = typed<T>(index);
    written_[index] = true;
    return memory;
  }

 private:
  friend class Engine;
  using Lease::Lease;

  std::vector<bool> written_;
  std::size_t ticket_ = 0;
};

}  // namespace overspill
