#include <fmt/core.h>

#include <variant>

#include "overspill/error.h"
#include "overspill/machine.h"
#include "overspill/size.h"
#include "src/settings/json.h"
#include "src/settings/names.h"

namespace overspill {
namespace {

using Bytes = std::uint64_t Machine::*;
using Rate = double Machine::*;

struct Figure {
  const char* key;
  std::variant<Bytes, Rate> member;
  const char* unit;  ///< What follows a size in the file. Null for a plain number.
  bool (*needed)(const Machine&);
  bool may_be_zero = false;

  double of(const Machine& machine) const {
    return std::visit([&](auto field) { return static_cast<double>(machine.*field); }, member);
  }
};

/// For a file without `device_bandwidth`. It gives an H100 of 550 TFLOP/s 3 TB/s, which is nine
/// tenths of its data sheet's figure.
constexpr double kOperationsPerByte = 183;

constexpr auto kAlways = [](const Machine&) { return true; };
constexpr auto kWithGpus = [](const Machine& machine) { return machine.gpus > 0; };
constexpr auto kWithDrives = [](const Machine& machine) { return machine.nvme_capacity > 0; };

constexpr std::array kFigures{
    Figure{"device_memory", &Machine::device_memory, "", kWithGpus},
    Figure{"device_tflops", &Machine::device_tflops, nullptr, kAlways},
    Figure{"pcie_bandwidth", &Machine::pcie_bandwidth, "/s", kAlways},
    Figure{"pcie_duplex_bandwidth", &Machine::pcie_duplex_bandwidth, "/s",
           [](const Machine& machine) { return machine.pcie_duplex_bandwidth != 0; }},
    Figure{"fabric_bandwidth", &Machine::fabric_bandwidth, "/s",
           [](const Machine& machine) { return machine.gpus != 1; }},
    Figure{"host_memory", &Machine::host_memory, "", kAlways},
    Figure{"host_bandwidth", &Machine::host_bandwidth, "/s", kAlways},
    Figure{"device_bandwidth", &Machine::device_bandwidth, "/s", kAlways},
    Figure{"host_cores", &Machine::host_cores, nullptr,
           [](const Machine& machine) { return machine.host_cores != 0; }},
    Figure{"adam_parameters_per_second", &Machine::adam_parameters_per_second, nullptr, kAlways},
    Figure{"nvme_capacity", &Machine::nvme_capacity, "", kWithDrives},
    Figure{"nvme_read", &Machine::nvme_read, "/s", kWithDrives},
    Figure{"nvme_write", &Machine::nvme_write, "/s", kWithDrives},
    Figure{"nvme_latency", &Machine::nvme_latency, nullptr, kWithDrives, true},
};

[[noreturn]] void refuse_key(std::string_view key, const detail::Json& value, const char* wanted) {
  throw ConfigError(
      fmt::format("The machine's '{}' is {:.80}. It must be {}.", key, value.dump(), wanted));
}

void set_figure(Machine& machine, const Figure& figure, const detail::Json& value) {
  std::string text = detail::folded(detail::text_of(value));
  const Bytes* bytes = std::get_if<Bytes>(&figure.member);
  if (figure.unit == nullptr) {
    const std::optional<double> number = detail::number_in(value);
    if (!number || *number < 0)
      refuse_key(figure.key, value,
                 figure.may_be_zero ? "a number of seconds, such as 0.0001" : "a number above 0");
    machine.*std::get<Rate>(figure.member) = *number;
    return;
  }
  if (bytes == nullptr && text.ends_with("/s")) text.resize(text.size() - 2);
  try {
    const std::uint64_t size = parse_size(text);
    std::visit([&](auto field) { machine.*field = size; }, figure.member);
  } catch (const ConfigError&) {
    refuse_key(figure.key, value,
               bytes != nullptr ? R"(a size such as "80GB")" : R"(a rate such as "50GB/s")");
  }
}

}  // namespace

Machine Machine::from_json(std::string_view json) {
  Machine machine{.device_bandwidth = 0};
  std::vector<std::string_view> keys{"note", "gpus"};
  for (const Figure& figure : kFigures) keys.emplace_back(figure.key);
  const detail::Json file = detail::parse_object(json, "The machine file");
  for (const auto& [key, value] : file.items()) {
    const auto place = std::find(keys.begin(), keys.end(), key);
    if (place == keys.end()) {
      throw ConfigError(fmt::format("A machine has no '{:.80}'. Did you mean '{}'?", key,
                                    detail::nearest_name(key, keys)));
    }
    if (key == "note") {
      machine.note = detail::text_of(value);
    } else if (key == "gpus") {
      const double gpus = detail::number_in(value).value_or(-1);
      if (gpus < 0 || gpus > 4096 || gpus != std::floor(gpus)) {
        refuse_key(key, value, "a whole number from 0 to 4096");
      }
      machine.gpus = static_cast<int>(gpus);
    } else {
      set_figure(machine, kFigures.at(place - keys.begin() - 2), value);
    }
  }
  if (!file.contains("gpus")) throw ConfigError("The machine has no 'gpus'. Add it; 0 is the CPU.");
  if (machine.device_bandwidth == 0) {
    machine.device_bandwidth = machine.gpus > 0 ? machine.device_tflops * 1e12 / kOperationsPerByte
                                                : machine.host_bandwidth;
  }
  machine.validate();
  return machine;
}

void Machine::validate() const {
  if (gpus < 0) throw ConfigError("The machine's 'gpus' is negative. Use 0 for the CPU.");
  for (const Figure& figure : kFigures) {
    const double value = figure.of(*this);
    const bool sound = (value > 1e-9 && value < 1e19) || (value == 0 && figure.may_be_zero);
    if (sound || !figure.needed(*this)) continue;
    throw ConfigError(fmt::format(
        "The machine's '{}' is missing, zero or absurd. 'overspill probe --json' writes a whole "
        "machine file.",
        figure.key));
  }
  if (nvme_latency > 1) {
    throw ConfigError(fmt::format(
        "The machine's 'nvme_latency' is {}. Give it in seconds, such as 0.0001.", nvme_latency));
  }
}

std::string Machine::to_json() const {
  const std::string quoted =
      detail::Json(note).dump(-1, ' ', false, detail::Json::error_handler_t::replace);
  std::string text = fmt::format("{{\n  \"note\": {},\n  \"gpus\": {}", quoted, gpus);
  for (const Figure& figure : kFigures) {
    if (!figure.needed(*this)) continue;
    const double value = figure.of(*this);
    text += fmt::format(",\n  \"{}\": ", figure.key);
    text += figure.unit == nullptr ? fmt::format("{:.4g}", value)
                                   : fmt::format("\"{:.6g}GB{}\"", value / 1e9, figure.unit);
  }
  return text + "\n}";
}

}  // namespace overspill
