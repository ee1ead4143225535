#pragma once

#include <gloo/context.h>

#include <chrono>
#include <memory>
#include <string>

#include "overspill/world.h"
#include "src/comm/control.h"

namespace overspill::detail {

/// Connects every rank to every other over TCP.
std::shared_ptr<gloo::Context> connect_gloo(int rank, int size, Rendezvous& rendezvous,
                                            const std::string& prefix,
                                            std::chrono::milliseconds timeout);

/// The same, for ranks that have a control channel already.
std::shared_ptr<gloo::Context> connect_gloo(Control& control, std::chrono::milliseconds timeout);

/// Gloo's message, without the source location that it starts with.
std::string gloo_cause(const std::exception& error);

}  // namespace overspill::detail
