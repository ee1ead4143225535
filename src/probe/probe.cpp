#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <future>
#include <latch>
#include <map>
#include <numeric>

#include "kernels/host/workers.h"
#include "offload/machine.h"
#include "offload/tiers.h"
#include "overspill/error.h"
#include "overspill/size.h"
#include "src/devices/devices.h"
#include "src/plan/assumptions.h"
#include "src/probe/checks.h"
#include "src/probe/loads.h"
#include "src/state/planes.h"

namespace overspill {
namespace {

/// Starts each measurement on a thread of its own, all at the same moment.
std::vector<double> all_at_once(std::size_t count,
                                const std::function<double(std::size_t)>& measure) {
  std::latch start(static_cast<std::ptrdiff_t>(count));
  std::vector<std::future<double>> running;
  for (std::size_t i = 0; i < count; ++i) {
    running.push_back(std::async(std::launch::async, [&, i] {
      start.arrive_and_wait();
      return measure(i);
    }));
  }
  std::vector<double> results(count);
  std::transform(running.begin(), running.end(), results.begin(),
                 [](std::future<double>& result) { return result.get(); });
  return results;
}

/// A device, with memory on both sides of its link.
struct Link {
  Link(std::shared_ptr<offload::Device> opened, std::uint64_t bytes, const Config& config)
      : device(std::move(opened)),
        tiers(*device, {{2 * bytes, bytes, 0}}, {}, config),
        stream(*device),
        return_stream(*device) {}

  /// Queues the copy several times behind one wait, since a wait takes as long as a short copy.
  double rate(const offload::Region& from, const offload::Region& to, int times) {
    tiers.copy(from.slice(0, 1), to.slice(0, 1), stream.get());  // A thread's first call is slow.
    device->record(stream.get())->synchronize();
    return times * static_cast<double>(from.bytes) / detail::seconds_of([&] {
             for (int i = 0; i < times; ++i) tiers.copy(from, to, stream.get());
             device->record(stream.get())->synchronize();
           });
  }

  /// Copies that many bytes each way at once.
  double duplex_rate(std::uint64_t bytes) {
    return 2 * static_cast<double>(bytes) / detail::seconds_of([&] {
             tiers.copy({Tier::Host, 0, bytes}, {Tier::Device, 0, bytes}, stream.get());
             tiers.copy({Tier::Device, bytes, bytes}, {Tier::Host, bytes, bytes},
                        return_stream.get());
             device->record(stream.get())->synchronize();
             device->record(return_stream.get())->synchronize();
           });
  }

  std::shared_ptr<offload::Device> device;
  offload::Tiers tiers;
  offload::OwnedStream stream;
  offload::OwnedStream return_stream;
};

class Prober {
 public:
  Prober(Config config, Effort effort)
      : config_(std::move(config)), scale_(effort == Effort::Quick ? 1 : 4) {
    config_.validate();
    config_.on_warning = [](const std::string&) {};  // The checks say it.
  }

  Probe run() {
    machine_.nvme_capacity = nvme::scratch_capacity(config_.nvme_dirs);
    machine_.host_memory = offload::available_memory();
    machine_.host_cores = static_cast<double>(offload::allowed_cores().size());
    checks_ = detail::check_system(config_);
    open_devices();
    measure_host();
    measure_device();
    if (!config_.nvme_dirs.empty()) measure_drives();
    return {machine_, checks_};
  }

 private:
  double median_of(const std::function<double()>& measure) const {
    std::vector<double> values(scale_ == 1 ? 3 : 5);
    std::generate(values.begin(), values.end(), measure);
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
  }

  void open_devices() {
    devices_ = {detail::open_device(config_, {})};
    if (devices_[0]->info().uses_host_memory) return;
    machine_.gpus = config_.gpu ? 1 : detail::count_gpus();
    if (!config_.gpu) devices_.clear();
    while (std::ssize(devices_) < machine_.gpus) {
      devices_.push_back(detail::make_gpu_device(static_cast<int>(devices_.size())));
    }
    machine_.device_memory = devices_[0]->info().free_bytes;
    for (const auto& device : devices_) {
      machine_.device_memory = std::min(machine_.device_memory, device->info().free_bytes);
    }
  }

  /// Each device gets the cores and the memory that its rank would, and all work at once.
  void measure_host() {
    std::vector<offload::CoreClaim> claims;
    claims.reserve(devices_.size());
    for (const auto& device : devices_) {
      claims.push_back({offload::allowed_cores(), device->info().numa_node});
    }
    const std::vector<std::vector<int>> shares = offload::share_cores(claims);
    std::map<std::vector<int>, int> node_of;  // Ranks that have the same cores count once.
    for (std::size_t i = 0; i < shares.size(); ++i) node_of[shares[i]] = claims[i].numa_node;
    std::deque<detail::AdamLoad> loads;
    for (const auto& [cores, node] : node_of) {
      const int threads = offload::worker_count(cores.size(), node_of.size());
      // Several times the caches, which grow with the cores. For why it is no power of two, see
      // `footprint`.
      const std::uint64_t parameters =
          std::min(7'603'200 * scale_ * threads, machine_.host_memory / node_of.size() / 8192 * 64);
      loads.emplace_back(parameters, DType::BFloat16, threads, cores, node);
    }
    const auto total = [&](double (detail::AdamLoad::*work)()) {
      return median_of([&] {
        const std::vector<double> rates = all_at_once(loads.size(), [&](std::size_t i) {
          kernels::confine_thread(
              std::next(node_of.begin(), static_cast<std::ptrdiff_t>(i))->first);
          return (loads[i].*work)();
        });
        return std::accumulate(rates.begin(), rates.end(), 0.0);
      });
    };
    machine_.adam_parameters_per_second = total(&detail::AdamLoad::adam);
    machine_.host_bandwidth =
        std::max(total(&detail::AdamLoad::stream),
                 machine_.adam_parameters_per_second * loads[0].bytes_per_parameter());
    for (const detail::AdamLoad& load : loads) load.verify();
  }

  /// GPUs share switches and the host's memory, so all copy at once, and the slowest counts.
  void measure_device() {
    // A GPU's cache and bandwidth grow with its memory. So a copy's source and target together
    // exceed the cache, and the copies within the GPU last some milliseconds.
    const std::uint64_t bytes =
        std::clamp(8 * (machine_.device_memory >> 30), 32 * scale_, std::uint64_t{128}) << 20;
    const auto repeats =
        static_cast<int>(std::max(std::uint64_t{1}, machine_.device_memory / 8 / bytes));
    std::deque<Link> links;
    for (const auto& device : devices_) links.emplace_back(device, bytes, config_);
    const auto rate = [&](const offload::Region& from, const offload::Region& to, int times = 1) {
      return median_of([&] {
        const std::vector<double> rates = all_at_once(
            links.size(), [&](std::size_t i) { return links[i].rate(from, to, times); });
        return *std::min_element(rates.begin(), rates.end());
      });
    };
    const offload::Region host{Tier::Host, 0, bytes};
    const offload::Region near{Tier::Device, 0, bytes};
    machine_.pcie_bandwidth = std::min(rate(host, near), rate(near, host));
    machine_.pcie_duplex_bandwidth = median_of([&] {
      const std::vector<double> rates =
          all_at_once(links.size(), [&](std::size_t i) { return links[i].duplex_rate(bytes / 2); });
      return *std::min_element(rates.begin(), rates.end());
    });
    machine_.device_bandwidth = 2 * rate(near, {Tier::Device, bytes, bytes}, repeats);
  }

  void measure_together(std::vector<std::filesystem::path> directories) {
    Config config = config_;
    config.nvme_dirs = std::move(directories);
    const std::uint64_t wanted = (std::uint64_t{256} << 20) * scale_ * config.nvme_dirs.size();
    const std::uint64_t room = nvme::scratch_capacity(config.nvme_dirs) / 2;
    if (room < wanted / 16) {
      throw CapacityError(fmt::format("'{}' has only {} free. Free some space.",
                                      config.nvme_dirs[0].string(), format_size(2 * room)));
    }
    detail::DiskLoad load(config, std::min(wanted, room));
    machine_.nvme_read = median_of([&] { return load.run(detail::Mix::Read); });
    machine_.nvme_write = median_of([&] { return load.run(detail::Mix::Write); });
    machine_.nvme_latency = median_of([&] { return load.latency(); });
  }

  void measure_drives() {
    constexpr double kSata = 0.6e9;
    for (const auto& directory : config_.nvme_dirs) {
      measure_together({directory});
      const double read = machine_.nvme_read;
      checks_.push_back(
          {"drive", read > kSata,
           fmt::format(
               "'{}' reads {:.2f} GB/s and writes {:.2f} GB/s.{}", directory.string(), read / 1e9,
               machine_.nvme_write / 1e9,
               read > kSata ? "" : " That is no faster than SATA. Use a local NVMe drive.")});
    }
    if (config_.nvme_dirs.size() > 1) measure_together(config_.nvme_dirs);
  }

  Config config_;
  std::uint64_t scale_;
  std::vector<std::shared_ptr<offload::Device>> devices_;
  Machine machine_;
  std::vector<Check> checks_;
};

}  // namespace

Machine assumed_machine(const Config& config, double measured_fabric) {
  return detail::rates_to_plan_with(config, detail::open_device(config, {})->info(),
                                    offload::allowed_cores().size(), measured_fabric);
}

Probe probe(const Config& config, Effort effort) {
  return Prober(config, effort).run();
}

}  // namespace overspill
