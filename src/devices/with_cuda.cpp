#include "kernels/cuda/cuda_kernels.h"
#include "offload/cuda/cuda_device.h"
#include "src/comm/nccl.h"
#include "src/devices/devices.h"

namespace overspill::detail {

int count_gpus() {
  return offload::count_cuda_devices();
}

int current_gpu() {
  return offload::current_cuda_device();
}

std::shared_ptr<offload::Device> make_gpu_device(int index) {
  return offload::make_cuda_device(index);
}

std::unique_ptr<kernels::Kernels> make_gpu_kernels() {
  return kernels::make_cuda_kernels();
}

std::unique_ptr<Communicator> make_gpu_communicator(Control& control, offload::Device& device,
                                                    std::chrono::milliseconds timeout,
                                                    const std::stop_token& give_up) {
  return make_nccl_communicator(control, device, timeout, give_up);
}

}  // namespace overspill::detail
