#include "src/devices/devices.h"

#include <fmt/core.h>

#include "offload/cpu/cpu_device.h"
#include "offload/machine.h"
#include "overspill/machine.h"

namespace overspill {

bool has_gpu() {
  return offload::gpu_is_present();
}

namespace detail {

std::shared_ptr<offload::Device> open_gpu(int local_rank) {
  const int count = count_gpus();
  if (count == 1) return make_gpu_device(0);  // Some launchers show each rank only its own GPU.
  if (local_rank < count) return make_gpu_device(local_rank);
  throw DeviceError(
      fmt::format("Local rank {} has no GPU: this machine shows {}. Start one rank for each GPU.",
                  local_rank, count));
}

std::shared_ptr<offload::Device> open_device(const Config& config, const World& world) {
  if (config.device == DeviceKind::Cpu) return offload::make_cpu_device();
  int count = 0;
  try {
    count = count_gpus();
  } catch (const ConfigError& error) {
    const bool asked = config.device == DeviceKind::Cuda || config.gpu;
    if (!asked && !has_gpu()) return offload::make_cpu_device();
    throw ConfigError(fmt::format("{} cannot be used. {} Or set device=cpu.",
                                  asked ? "device=cuda" : "This machine's GPU", error.what()));
  }
  if (config.gpu >= count) {
    throw ConfigError(
        fmt::format("There is no cuda:{}: this machine shows {}, numbered from 0. Check "
                    "CUDA_VISIBLE_DEVICES.",
                    *config.gpu, count));
  }
  if (config.gpu) return make_gpu_device(*config.gpu);
  return open_gpu(world.size == 1 && world.local_rank == 0 ? current_gpu() : world.local_rank);
}

}  // namespace detail
}  // namespace overspill
