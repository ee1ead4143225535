// What nvcc's host code for launch.cu calls in the CUDA runtime. So the tests run the product's own
// choice of kernel, grid and argument.

#include <cuda_runtime_api.h>

#include <tuple>

#include "tests/ptx/gpu.h"

namespace overspill::ptx {
namespace {

/// By the address that stands for each kernel on the host.
std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

std::tuple<dim3, dim3> configuration;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  return nullptr;
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  kernel_names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t, cudaStream_t) {
  configuration = {grid, block};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t*, void*) {
  std::tie(*grid, *block) = configuration;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t, cudaStream_t) {
  if (grid.z * block.y * block.z != 1) throw Fault("a dimension that is not pretended");
  Gpu::current().launch(kernel_names().at(kernel), grid.x, grid.y, block.x, arguments[0]);
  return cudaSuccess;
}

// CUDA 13 launches through these two.

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               std::size_t, cudaStream_t) {
  return cudaLaunchKernel(handle, grid, block, arguments, 0, nullptr);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  Gpu::current().load(kernel_names().at(kernel));
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) {
  return "a pretended error";
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace overspill::ptx
