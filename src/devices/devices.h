#pragma once

// Picks the back end, and opens its device, kernels and communicator.

#include <memory>
#include <stop_token>

#include "kernels/kernels.h"
#include "offload/device.h"
#include "overspill/config.h"
#include "overspill/world.h"
#include "src/comm/communicator.h"
#include "src/comm/control.h"

namespace overspill::detail {

/// The device that the settings give this rank.
std::shared_ptr<offload::Device> open_device(const Config& config, const World& world);

/// Throws ConfigError, saying why, if CUDA has no usable GPU.
std::shared_ptr<offload::Device> open_gpu(int local_rank);

// CMake picks the file that defines the rest: with_cuda.cpp or without_cuda.cpp.

/// Throws as `open_gpu` does.
int count_gpus();

int current_gpu();

std::shared_ptr<offload::Device> make_gpu_device(int index);

std::unique_ptr<kernels::Kernels> make_gpu_kernels();

std::unique_ptr<Communicator> make_gpu_communicator(Control& control, offload::Device& device,
                                                    std::chrono::milliseconds timeout,
                                                    const std::stop_token& give_up = {});

}  // namespace overspill::detail
