#pragma once

#include <memory>

#include "offload/device.h"
#include "overspill/world.h"
#include "src/comm/communicator.h"
#include "src/comm/control.h"
#include "src/comm/heartbeats.h"

namespace overspill::detail {

std::unique_ptr<Control> make_gloo_control(const World& world, std::chrono::milliseconds timeout);

std::unique_ptr<Heartbeats> make_gloo_heartbeats(Control& control,
                                                 std::chrono::milliseconds timeout);

/// For devices whose memory the host can touch.
std::unique_ptr<Communicator> make_gloo_communicator(Control& control, offload::Device& device,
                                                     std::chrono::milliseconds timeout);

}  // namespace overspill::detail
