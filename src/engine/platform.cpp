#include "src/engine/platform.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "kernels/host/host_kernels.h"
#include "offload/machine.h"
#include "overspill/error.h"
#include "src/comm/gloo.h"
#include "src/plan/assumptions.h"
#include "src/settings/json.h"

namespace overspill::detail {
namespace {

/// The values that must be the same on every rank. An error names a mismatch by its key.
Json common_ground(const Layout& layout, const Config& config, const offload::DeviceInfo& device) {
  std::string model;
  for (const UnitSpec& unit : layout.model()) {
    for (const TensorSpec& tensor : unit.tensors) {
      model += fmt::format("{}/{}[{}]{}{}{};", unit.name, tensor.name, fmt::join(tensor.shape, ","),
                           name_of(tensor.dtype), tensor.elements(),
                           tensor.trainable ? moment_count(tensor, config.algorithm) : 0);
    }
  }
  Json common{
      {"model (names, shapes, dtypes, or what is frozen)", std::hash<std::string>{}(model)},
      {"kind of device", device.uses_host_memory},
      {"stage", config.stage.value_or(-1)},
      {"setting of lockstep", config.lockstep.value_or(0)},
      {"gradient_dtype", config.gradient_dtype},
      {"reduce_dtype", config.reduce_dtype},
      {"setting of update", config.update},
      {"setting of write_moments", config.write_moments},
      {"setting of moments", config.moments},
      {"algorithm", config.algorithm},
      {"setting of activations", config.activations ? name_of(*config.activations) : "auto"},
      {"choice of budgets", config.host_memory.has_value()},
      {"number of nvme_dirs", config.nvme_dirs.size()}};
  for (const RoleSpec& role : kRoles) {
    const std::optional<Tier>& home = config.*role.home;
    common[fmt::format("setting of {}", role.name)] = home ? name_of(*home) : "auto";
  }
  return common;
}

std::vector<Json> share(Agreement& agreement, const char* label, const Json& mine) {
  std::vector<Json> all;
  for (const std::string& text : agreement.meet(label, mine.dump()))
    all.push_back(Json::parse(text));
  return all;
}

Json introduce(const Layout& layout, const Config& config, const offload::DeviceInfo& device) {
  Json cores = Json::array();
  for (const offload::Core& core : offload::allowed_cores()) {
    cores.push_back({core.id, core.numa_node, core.physical});
  }
  return {{"common", common_ground(layout, config, device)},
          {"machine", offload::machine_identity()},
          {"gpu", device.identity},
          {"node", device.numa_node},
          {"cores", cores}};
}

void require_compatible(const std::vector<Json>& ranks) {
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
    const Json& other = ranks[rank];
    for (const auto& [what, value] : ranks[0].at("common").items()) {
      if (other.at("common").at(what) == value) continue;
      throw ConfigError(fmt::format(
          "Ranks 0 and {} differ in their {}. Give every rank the same model and settings.", rank,
          what));
    }
    for (std::size_t earlier = 0; earlier < rank; ++earlier) {
      if (other.at("gpu") == "" || other.at("gpu") != ranks[earlier].at("gpu") ||
          other.at("machine") != ranks[earlier].at("machine")) {
        continue;
      }
      throw ConfigError(fmt::format(
          "Ranks {} and {} are both on the GPU at {}. Start one rank for each GPU, and check "
          "CUDA_VISIBLE_DEVICES.",
          earlier, rank, other.at("gpu").get<std::string>()));
    }
  }
}

/// The ranks on this rank's machine.
struct Neighbourhood {
  std::vector<offload::CoreClaim> claims;
  std::size_t mine = 0;
};

Neighbourhood neighbours_of(const std::vector<Json>& ranks, std::size_t me) {
  Neighbourhood result;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].at("machine") != ranks[me].at("machine")) continue;
    if (rank == me) result.mine = result.claims.size();
    offload::CoreClaim& claim = result.claims.emplace_back();
    claim.numa_node = ranks[rank].at("node");
    for (const Json& core : ranks[rank].at("cores")) {
      claim.allowed.push_back({core.at(0), core.at(1), core.at(2)});
    }
  }
  return result;
}

/// The smallest of every rank's budget.
offload::Budget agree_on(const offload::Budget& mine, Agreement& agreement) {
  offload::Budget budget = mine;
  for (const Json& other : share(agreement, "the budgets", mine.bytes.values)) {
    for (const Tier tier : kTiers) {
      const std::uint64_t bytes = other.at(static_cast<std::size_t>(tier));
      budget.bytes[tier] = std::min(budget.bytes[tier], bytes);
    }
  }
  return budget;
}

std::size_t cores_of_machine(const Neighbourhood& near) {
  std::set<int> ids;
  for (const offload::CoreClaim& claim : near.claims) {
    for (const offload::Core& core : claim.allowed) ids.insert(core.id);
  }
  return ids.size();
}

/// The size of the all-gather that tells which fabric joins the GPUs. A model that is smaller than
/// that is not worth the time. It depends only on what all ranks have in common.
std::size_t bytes_to_time(const Layout& layout) {
  constexpr std::size_t kBytes = std::size_t{128} << 20;
  std::uint64_t model = 0;
  for (const Flat& flat : layout.flats()) model += flat.elements * size_of(flat.dtype);
  return model < kBytes ? 0 : kBytes;
}

struct DeviceBuffer {
  DeviceBuffer(offload::Device& owner, std::size_t size)
      : device(owner), bytes(size == 0 ? std::span<std::byte>() : owner.allocate(size)) {}
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer() {
    if (!bytes.empty()) device.deallocate(bytes);
  }

  offload::Device& device;
  std::span<std::byte> bytes;
};

/// Ranks may have been given different hints, and all must follow one recipe.
Recipe recipe_of_rank_0(int rank, const std::function<Recipe()>& choose, Agreement& agreement) {
  Recipe recipe = rank == 0 ? choose() : Recipe{};
  const std::string mine(reinterpret_cast<const char*>(&recipe), sizeof recipe);
  std::memcpy(&recipe, agreement.meet("the plan", mine).front().data(), sizeof recipe);
  return recipe;
}

}  // namespace

Platform::Platform(const Layout& layout, const Config& config, const World& world,
                   Backends backends, Control* control, Agreement& agreement, Watchdog& watchdog)
    : device_(backends.device ? backends.device : open_device(config, world)) {
  const offload::DeviceInfo device = device_->info();
  const std::vector<Json> ranks = share(agreement, "the start", introduce(layout, config, device));
  require_compatible(ranks);

  const Neighbourhood near = neighbours_of(ranks, static_cast<std::size_t>(world.rank));
  cores_ = offload::share_cores(near.claims)[near.mine];
  const int threads = backends.threads > 0
                          ? backends.threads
                          : offload::worker_count(cores_.size(), near.claims.size());
  host_kernels_ = kernels::make_host_kernels(threads, cores_);
  gpu_kernels_ = device.uses_host_memory ? backends.device_kernels : make_gpu_kernels();

  // NCCL takes device memory of its own, so it connects before the budget is read.
  double fabric = 0;
  if (control != nullptr) {
    // Connecting has deadlines of its own, but the abort after one of them can hang.
    const Watchdog::Limit limit(watchdog, 3 * start_up_timeout(timeout_of(config)),
                                "connecting to the other ranks");
    // It is allocated before any rank can be inside a collective, for which it might have to wait.
    const DeviceBuffer sample(*device_, device.uses_host_memory ? 0 : bytes_to_time(layout));
    communicator_ = device.uses_host_memory
                        ? make_gloo_communicator(*control, *device_, timeout_of(config))
                        : make_gpu_communicator(*control, *device_, timeout_of(config),
                                                watchdog.set_up_token());
    if (!sample.bytes.empty()) fabric = communicator_->measure_bandwidth(sample.bytes);
  }
  const offload::Supply supply{device_->info(), offload::available_memory(),
                               nvme::scratch_capacity(config.nvme_dirs), near.claims.size()};
  const offload::Budget budget =
      agree_on(offload::make_budget(config, supply, most_to_pin(config, layout)), agreement);
  Outlook outlook{
      backends.machine.value_or(rates_to_plan_with(config, device, cores_of_machine(near), fabric)),
      workload_to_plan_for(config, layout)};
  // The virtual clock divides one host's rates among all ranks of the job. So a job on several
  // machines is given the rates of all its hosts together.
  const double machines = static_cast<double>(world.size) / static_cast<double>(near.claims.size());
  for (const auto rate : {&Machine::host_bandwidth, &Machine::adam_parameters_per_second,
                          &Machine::host_cores, &Machine::nvme_read, &Machine::nvme_write}) {
    outlook.machine.*rate *= machines;
  }
  if (machines > 1 && config.machine.empty()) {
    constexpr double kNominalNetwork = 25e9;
    outlook.machine.fabric_bandwidth = std::min(outlook.machine.fabric_bandwidth, kNominalNetwork);
  }
  planned_ = std::make_unique<Planned>(make_plan(
      {layout, config, budget, world.rank, backends.tuning}, outlook, [&](const auto& choose) {
        Recipe recipe = recipe_of_rank_0(world.rank, choose, agreement);
        if (backends.amend_recipe) backends.amend_recipe(recipe);
        return recipe;
      }));
  planned_->plan.device = device.name;
  tiers_ = std::make_unique<offload::Tiers>(*device_, map().total_bytes, map().staging, config,
                                            backends.wrap_queue, offload::memory_nodes(cores_));
}

Hardware Platform::hardware() {
  return {*device_,
          *tiers_,
          *host_kernels_,
          gpu_kernels_ ? *gpu_kernels_ : *host_kernels_,
          communicator_.get(),
          plan().ranks};
}

}  // namespace overspill::detail
