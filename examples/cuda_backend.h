#pragma once

// The arithmetic of mlp.cpp on a GPU. All of it is queued on one stream, which is the one that the
// engine's calls get.

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <overspill/overspill.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "cuda_kernel.h"
#include "factor.h"

namespace mlp {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw overspill::DeviceError(cudaGetErrorString(status));
}

inline void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw overspill::DeviceError(cublasGetStatusString(status));
}

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

/// The trainer's own device memory. The engine leaves `activation_memory` free for it.
class Matrix {
 public:
  explicit Matrix(std::size_t size) : size_(size) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, size * sizeof(float)));
    memory_.reset(static_cast<float*>(memory));
  }

  float* data() const { return memory_.get(); }
  float* begin() const { return data(); }
  float* end() const { return data() + size_; }
  std::size_t size() const { return size_; }

 private:
  Owned<float*, cudaFree> memory_;
  std::size_t size_;
};

class Backend {
 public:
  static constexpr overspill::DeviceKind kDevice = overspill::DeviceKind::Cuda;

  /// `device` is the plan's, such as "cuda:1". The engine leaves the thread's current GPU alone.
  Backend(const std::string& device, std::size_t largest_copy) {
    if (device == "cpu") throw overspill::ConfigError("mlp_cuda needs a GPU. Run mlp.");
    check(cudaSetDevice(std::stoi(device.substr(device.find(':') + 1))));
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream);
    cublasHandle_t blas = nullptr;
    check(cublasCreate(&blas));
    blas_.reset(blas);
    check(cublasSetStream(blas, stream));
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, largest_copy * sizeof(float)));
    pinned_.reset(static_cast<float*>(pinned));
  }

  overspill::Stream stream() const { return {stream_.get()}; }

  void upload(const std::vector<float>& values, Matrix& to) {
    std::ranges::copy(values, pinned_.get());
    copy(to.data(), pinned_.get(), to.size(), cudaMemcpyHostToDevice);
  }

  std::vector<float> download(const Matrix& from) {
    copy(pinned_.get(), from.data(), from.size(), cudaMemcpyDeviceToHost);
    return {pinned_.get(), pinned_.get() + from.size()};
  }

  /// `out = a * b + keep * out`. cuBLAS stores columns, so it is asked for the transpose.
  void multiply(const Factor& a, const Factor& b, float keep, std::span<float> out) {
    const auto as = [](const Factor& f) { return f.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float one = 1;
    check(cublasSgemm(blas_.get(), as(b), as(a), b.columns, a.rows, a.columns, &one,
                      b.values.data(), b.stride(), a.values.data(), a.stride(), &keep, out.data(),
                      b.columns));
  }

  /// `to = scale * from + keep * to`
  void add(float scale, const Matrix& from, float keep, Matrix& to) {
    const auto size = static_cast<int>(to.size());
    check(cublasSgeam(blas_.get(), CUBLAS_OP_N, CUBLAS_OP_N, size, 1, &scale, from.data(), size,
                      &keep, to.data(), size, to.data(), size));
  }

  void keep_where_positive(const Matrix& gate, Matrix& values) {
    check(launch_keep_where_positive(gate.data(), values.data(), values.size(), stream_.get()));
  }

 private:
  /// It waits, since there is only one pinned buffer.
  void copy(float* to, const float* from, std::size_t size, cudaMemcpyKind kind) {
    check(cudaMemcpyAsync(to, from, size * sizeof(float), kind, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cublasHandle_t, cublasDestroy> blas_;
  Owned<float*, cudaFreeHost> pinned_;
};

}  // namespace mlp
