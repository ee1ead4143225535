#include <fmt/core.h>

#include <algorithm>

#include "offload/machine.h"
#include "overspill/error.h"
#include "overspill/size.h"
#include "src/engine/platform.h"
#include "src/probe/checks.h"
#include "src/probe/loads.h"

namespace overspill {
namespace {

using offload::CopyKind;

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
    checks_ = detail::check_system(config_);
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

  void measure_host() {
    const int threads = detail::worker_count(offload::allowed_cores().size(), 1);
    // Several times the caches, which grow with the cores. For why it is no power of two, see
    // `footprint`.
    const std::uint64_t parameters =
        std::min(7'603'200 * scale_ * threads, machine_.host_memory / 8192 * 64);
    detail::AdamLoad load(parameters, DType::BFloat16, threads);
    machine_.adam_parameters_per_second = median_of([&] { return load.adam(); });
    machine_.host_bandwidth = std::max(median_of([&] { return load.stream(); }),
                                       machine_.adam_parameters_per_second * 26);
    load.verify();
  }

  void measure_device() {
    const std::shared_ptr<offload::Device> device = detail::open_device(config_, {});
    const std::size_t bytes = (std::size_t{32} << 20) * scale_;
    if (const offload::DeviceInfo info = device->info(); !info.uses_host_memory) {
      machine_.gpus = detail::count_gpus();
      machine_.device_memory = info.free_bytes;
    }
    offload::Tiers tiers(*device, {{2 * bytes, bytes, 0}}, {}, config_);
    const offload::OwnedStream stream(*device);
    const auto rate = [&](const offload::Region& from, const offload::Region& to) {
      return median_of([&] {
        return static_cast<double>(bytes) / detail::seconds_of([&] {
                 tiers.copy(from, to, stream.get());
                 device->record(stream.get())->synchronize();
               });
      });
    };
    const offload::Region host{Tier::Host, 0, bytes};
    const offload::Region near{Tier::Device, 0, bytes};
    machine_.pcie_bandwidth = std::min(rate(host, near), rate(near, host));
    machine_.device_bandwidth = 2 * rate(near, {Tier::Device, bytes, bytes});
  }

  std::pair<double, double> rates_of(std::vector<std::filesystem::path> directories) const {
    Config config = config_;
    config.nvme_dirs = std::move(directories);
    const std::uint64_t wanted = (std::uint64_t{256} << 20) * scale_ * config.nvme_dirs.size();
    const std::uint64_t room = nvme::scratch_capacity(config.nvme_dirs) / 2;
    if (room < wanted / 16) {
      throw CapacityError(fmt::format("'{}' has only {} free. Free some space.",
                                      config.nvme_dirs[0].string(), format_size(2 * room)));
    }
    detail::DiskLoad load(config, std::min(wanted, room));
    return {median_of([&] { return load.run(detail::Mix::Read); }),
            median_of([&] { return load.run(detail::Mix::Write); })};
  }

  void measure_drives() {
    constexpr double kSata = 0.6e9;
    for (const auto& directory : config_.nvme_dirs) {
      const auto [read, write] = rates_of({directory});
      checks_.push_back(
          {"drive", read > kSata,
           fmt::format(
               "'{}' reads {:.2f} GB/s and writes {:.2f} GB/s.{}", directory.string(), read / 1e9,
               write / 1e9,
               read > kSata ? "" : " That is no faster than SATA. Use a local NVMe drive.")});
      machine_.nvme_read = read;
      machine_.nvme_write = write;
    }
    if (config_.nvme_dirs.size() == 1) return;
    std::tie(machine_.nvme_read, machine_.nvme_write) = rates_of(config_.nvme_dirs);
  }

  Config config_;
  std::uint64_t scale_;
  Machine machine_;
  std::vector<Check> checks_;
};

}  // namespace

Probe probe(const Config& config, Effort effort) {
  return Prober(config, effort).run();
}

}  // namespace overspill
