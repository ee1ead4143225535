#pragma once

#include "overspill/world.h"
#include "src/comm/agreement.h"
#include "src/engine/backends.h"
#include "src/runtime/operation_runner.h"
#include "src/runtime/watchdog.h"

namespace overspill::detail {

/// One rank's hardware, and the plan for it that all ranks agreed on. Building it reserves
/// everything that the job will ever use.
class Platform {
 public:
  Platform(const Layout& layout, const Config& config, const World& world, Backends backends,
           Control* control, Agreement& agreement, Watchdog& watchdog);

  Hardware hardware();
  const Plan& plan() const { return planned_->plan; }
  const MemoryMap& map() const { return planned_->map; }
  const std::vector<int>& cores() const { return cores_; }

 private:
  std::shared_ptr<offload::Device> device_;
  std::vector<int> cores_;
  std::unique_ptr<Planned> planned_;
  std::unique_ptr<kernels::Kernels> host_kernels_;
  std::shared_ptr<kernels::Kernels> gpu_kernels_;
  std::unique_ptr<offload::Tiers> tiers_;
  std::unique_ptr<Communicator> communicator_;
};

inline std::chrono::milliseconds timeout_of(const Config& config) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(config.timeout));
}

}  // namespace overspill::detail
