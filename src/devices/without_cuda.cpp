#include "overspill/error.h"
#include "src/devices/devices.h"

namespace overspill::detail {
namespace {

constexpr const char* kRefusal = "Overspill was built without CUDA, because "
#include <why_no_cuda.inc>
    ;

[[noreturn]] void refuse() {
  throw ConfigError(kRefusal);
}

}  // namespace

int count_gpus() {
  refuse();
}

int current_gpu() {
  refuse();
}

std::shared_ptr<offload::Device> make_gpu_device(int) {
  refuse();
}

std::unique_ptr<kernels::Kernels> make_gpu_kernels() {
  refuse();
}

std::unique_ptr<Communicator> make_gpu_communicator(Control&, offload::Device&,
                                                    std::chrono::milliseconds,
                                                    const std::stop_token&) {
  refuse();
}

}  // namespace overspill::detail
