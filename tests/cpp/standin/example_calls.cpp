// What the CUDA example needs beyond the engine: cuBLAS, its own kernel, and pinned memory.

#include <cblas.h>
#include <cublas_v2.h>
#include <unistd.h>

#include <cstdlib>

#include "examples/cuda_kernel.h"
#include "tests/cpp/standin/pretend_gpu.h"

struct cublasContext {  // NOLINT(readability-identifier-naming)
  int gpu;
  cudaStream_t stream = nullptr;
};

namespace overspill::standin {
namespace {

/// A matrix that is stored column by column.
template <typename T>
T* reach_matrix(T* values, cublasOperation_t as, int rows, int columns, int stride) {
  if (as != CUBLAS_OP_N) std::swap(rows, columns);
  require(stride >= rows, "a matrix whose columns overlap");
  return reach(values, (static_cast<std::size_t>(columns - 1) * stride + rows) * sizeof(float));
}

cublasStatus_t run(cublasHandle_t handle, std::function<void()> work) {
  require(handle->gpu == current_gpu(), "the cuBLAS handle is not one of the current device");
  enqueue(handle->stream, std::move(work));
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) {
  const std::size_t page = getpagesize();
  bytes = (bytes + page - 1) / page * page;
  *memory = std::aligned_alloc(page, bytes);
  return cudaHostRegister(*memory, bytes, 0);
}

cudaError_t cudaFreeHost(void* memory) {
  const cudaError_t status = cudaHostUnregister(memory);
  std::free(memory);
  return status;
}

const char* cublasGetStatusString(cublasStatus_t) {
  return "a pretended error";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext{current_gpu()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t a_as, cublasOperation_t b_as,
                           int rows, int columns, int depth, const float* scale, const float* a,
                           int a_stride, const float* b, int b_stride, const float* keep,
                           float* out, int stride) {
  a = reach_matrix(a, a_as, rows, depth, a_stride);
  b = reach_matrix(b, b_as, depth, columns, b_stride);
  out = reach_matrix(out, CUBLAS_OP_N, rows, columns, stride);
  return run(handle, [=, scale = *scale, keep = *keep] {
    const auto as = [](cublasOperation_t op) {
      return op == CUBLAS_OP_N ? CblasNoTrans : CblasTrans;
    };
    cblas_sgemm(CblasColMajor, as(a_as), as(b_as), rows, columns, depth, scale, a, a_stride, b,
                b_stride, keep, out, stride);
  });
}

cublasStatus_t cublasSgeam(cublasHandle_t handle, cublasOperation_t a_as, cublasOperation_t b_as,
                           int rows, int columns, const float* a_scale, const float* a,
                           int a_stride, const float* b_scale, const float* b, int b_stride,
                           float* out, int stride) {
  require(columns == 1 && a_as == CUBLAS_OP_N && b_as == CUBLAS_OP_N,
          "a sum that is not pretended");
  a = reach_matrix(a, a_as, rows, 1, a_stride);
  b = reach_matrix(b, b_as, rows, 1, b_stride);
  out = reach_matrix(out, CUBLAS_OP_N, rows, 1, stride);
  return run(handle, [=, a_scale = *a_scale, b_scale = *b_scale] {
    // cuBLAS does not read a matrix whose scale is zero.
    for (int i = 0; i < rows; ++i) out[i] = a_scale * a[i] + (b_scale == 0 ? 0 : b_scale * b[i]);
  });
}

}  // extern "C"

}  // namespace overspill::standin

cudaError_t mlp::launch_keep_where_positive(const float* gate, float* values, std::size_t size,
                                            cudaStream_t stream) {
  namespace standin = overspill::standin;
  gate = standin::reach(gate, size * sizeof(float));
  values = standin::reach(values, size * sizeof(float));
  return standin::enqueue("kernel", stream, [=] {
    for (std::size_t i = 0; i < size; ++i) values[i] = gate[i] > 0 ? values[i] : 0;
  });
}
