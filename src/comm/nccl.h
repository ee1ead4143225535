#pragma once

#include <memory>
#include <stop_token>

#include "offload/device.h"
#include "src/comm/communicator.h"
#include "src/comm/control.h"

namespace overspill::detail {

/// Loads libnccl.so.2 by name, which is PyTorch's copy if that is in the process, and connects.
/// `give_up` ends the wait for ranks that will never come.
std::unique_ptr<Communicator> make_nccl_communicator(Control& control, offload::Device& device,
                                                     std::chrono::milliseconds timeout,
                                                     const std::stop_token& give_up);

}  // namespace overspill::detail
