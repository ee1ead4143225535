#include "kernels/cuda/cuda_kernels.h"
#include "offload/cuda/cuda_device.h"
#include "src/comm/nccl.h"
#include "src/engine/backends.h"

namespace overspill::detail {

std::shared_ptr<offload::Device> open_gpu(int local_rank) {
  return offload::make_cuda_device(local_rank);
}

std::unique_ptr<kernels::Kernels> make_gpu_kernels() {
  return kernels::make_cuda_kernels();
}

std::unique_ptr<Communicator> make_gpu_communicator(Control& control, offload::Device& device,
                                                    std::chrono::milliseconds timeout) {
  return make_nccl_communicator(control, device, timeout);
}

}  // namespace overspill::detail
