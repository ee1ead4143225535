#include "overspill/config.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <utility>

#include "overspill/error.h"
#include "overspill/size.h"
#include "src/settings/json.h"
#include "src/settings/names.h"

namespace overspill {
namespace {

constexpr double kLongestTimeout = 2e6;  // Milliseconds of it still fit 32 bits.
constexpr int kLargestCount = 1 << 30;
constexpr int kLargestGroup = 4096;  // PyTorch's micro-batches each take a thread.

template <typename T>
T choose(std::string_view value, std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::vector<std::string_view> names;
  for (const auto& [name, choice] : choices) {
    if (name == detail::folded(value)) return choice;
    names.push_back(name);
  }
  throw ConfigError(fmt::format("'{}' is not one of {}.", value, fmt::join(names, ", ")));
}

std::optional<int> stage_of(std::string_view value) {
  return choose<std::optional<int>>(
      value, {{"auto", std::nullopt}, {"0", 0}, {"1", 1}, {"2", 2}, {"3", 3}});
}

std::optional<Tier> tier_of(std::string_view value) {
  return choose<std::optional<Tier>>(value, {{"auto", std::nullopt},
                                             {"device", Tier::Device},
                                             {"host", Tier::Host},
                                             {"cpu", Tier::Host},
                                             {"nvme", Tier::Nvme}});
}

void set_device(Config& config, std::string_view value) {
  constexpr std::string_view kNumbered = "cuda:";
  const std::string name = detail::folded(value);
  int gpu = 0;
  const char* end = name.data() + name.size();
  const auto [rest, error] = name.starts_with(kNumbered)
                                 ? std::from_chars(name.data() + kNumbered.size(), end, gpu)
                                 : std::from_chars_result{};
  const bool numbered = rest == end && error == std::errc{} && gpu >= 0;
  config.device = choose<DeviceKind>(
      numbered ? "cuda" : value,
      {{"auto", DeviceKind::Auto}, {"cuda", DeviceKind::Cuda}, {"cpu", DeviceKind::Cpu}});
  config.gpu = numbered ? std::optional(gpu) : std::nullopt;
}

Precision precision_of(std::string_view value) {
  return choose<Precision>(value, {{"same", Precision::Same}, {"fp32", Precision::Float32}});
}

IoBackend io_of(std::string_view value) {
  return choose<IoBackend>(value, {{"auto", IoBackend::Auto},
                                   {"io_uring", IoBackend::IoUring},
                                   {"threads", IoBackend::Threads}});
}

UpdateOn update_of(std::string_view value) {
  return choose<UpdateOn>(value, {{"auto", UpdateOn::Auto},
                                  {"host", UpdateOn::Host},
                                  {"cpu", UpdateOn::Host},
                                  {"device", UpdateOn::Device}});
}

WriteMoments write_moments_of(std::string_view value) {
  return choose<WriteMoments>(value, {{"auto", WriteMoments::Auto},
                                      {"forward", WriteMoments::Forward},
                                      {"backward", WriteMoments::Backward}});
}

MomentType moments_of(std::string_view value) {
  return choose<MomentType>(
      value,
      {{"fp32", MomentType::Float32}, {"bf16", MomentType::BFloat16}, {"int8", MomentType::Int8}});
}

Algorithm algorithm_of(std::string_view value) {
  return choose<Algorithm>(
      value, {{"adamw", Algorithm::AdamW}, {"sgd", Algorithm::Sgd}, {"muon", Algorithm::Muon}});
}

std::optional<int> count_of(std::string_view value) {
  if (detail::folded(value) == "auto") return std::nullopt;
  const double count = detail::number_in(value).value_or(0);
  if (count >= 1 && count <= kLargestCount && count == std::floor(count)) {
    return static_cast<int>(count);
  }
  throw ConfigError(fmt::format("'{}' is not a whole number from 1 to {}.", value, kLargestCount));
}

std::optional<std::uint64_t> budget_of(std::string_view value) {
  return detail::folded(value) == "auto" ? std::nullopt : std::optional(parse_size(value));
}

double seconds_of(std::string_view value) {
  if (const auto seconds = detail::number_in(value)) return *seconds;
  throw ConfigError(fmt::format("'{}' is not a number of seconds.", value));
}

using Setter = void (*)(Config&, std::string_view);

template <auto Member, auto Parse>
void assign(Config& config, std::string_view value) {
  config.*Member = Parse(value);
}

const std::map<std::string_view, Setter>& setters() {
  static const std::map<std::string_view, Setter> kSetters{
      {"stage", assign<&Config::stage, stage_of>},
      {"weights", assign<&Config::weights, tier_of>},
      {"gradients", assign<&Config::gradients, tier_of>},
      {"optimizer", assign<&Config::optimizer, tier_of>},
      {"device", set_device},
      {"device_memory", assign<&Config::device_memory, budget_of>},
      {"activation_memory", assign<&Config::activation_memory, budget_of>},
      {"host_memory", assign<&Config::host_memory, budget_of>},
      {"nvme_dirs", [](Config& c, std::string_view value) { c.nvme_dirs.emplace_back(value); }},
      {"gradient_dtype", assign<&Config::gradient_dtype, precision_of>},
      {"reduce_dtype", assign<&Config::reduce_dtype, precision_of>},
      {"io", assign<&Config::io, io_of>},
      {"timeout", assign<&Config::timeout, seconds_of>},
      {"update", assign<&Config::update, update_of>},
      {"write_moments", assign<&Config::write_moments, write_moments_of>},
      {"moments", assign<&Config::moments, moments_of>},
      {"algorithm", assign<&Config::algorithm, algorithm_of>},
      {"activations", assign<&Config::activations, tier_of>},
      {"lockstep", assign<&Config::lockstep, count_of>},
      {"slice_tokens", assign<&Config::slice_tokens, count_of>},
      {"tokens", assign<&Config::tokens, count_of>},
      {"accumulate", assign<&Config::accumulate, count_of>},
      {"machine", [](Config& c, std::string_view value) { c.machine = value; }},
  };
  return kSetters;
}

Setter setter_of(std::string_view name) {
  if (const auto found = setters().find(name); found != setters().end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& [known, setter] : setters()) names.push_back(known);
  throw ConfigError(fmt::format("Unknown setting '{:.80}'. Did you mean '{}'?", name,
                                detail::nearest_name(name, names)));
}

}  // namespace

void Config::set(std::string_view name, std::string_view value) {
  const Setter setter = setter_of(name);
  try {
    setter(*this, value);
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("Setting {}: {}", name, error.what()));
  }
}

void Config::set_json(std::string_view json) {
  const detail::Json settings = detail::parse_object(json, "The settings");
  for (const auto& [name, value] : settings.items()) {
    setter_of(name);
    const bool is_list = name == "nvme_dirs";
    if (is_list) nvme_dirs.clear();
    if (value.is_object() || (value.is_array() && !is_list)) {
      throw ConfigError(fmt::format("Setting {} takes a single value.", name));
    }
    // Iterating gives an array's items, a single value itself, and nothing for null.
    for (const auto& item : value) {
      if (is_list && !item.is_string()) throw ConfigError("Setting nvme_dirs takes paths.");
      if (name == "machine" && !item.is_string())
        throw ConfigError("Setting machine takes a path.");
      set(name, detail::text_of(item));
    }
  }
}

void Config::validate() const {
  if (stage && (*stage < 0 || *stage > 3)) {
    throw ConfigError(fmt::format("Setting stage: {} is not one of auto, 0, 1, 2, 3.", *stage));
  }
  if (gpu && *gpu < 0) throw ConfigError(fmt::format("Setting gpu: {} is not 0 or more.", *gpu));
  if (algorithm != Algorithm::AdamW && moments != MomentType::Float32) {
    throw ConfigError("Compact moments are only for algorithm=adamw. Leave moments out.");
  }
  if (moments > MomentType::Int8) throw ConfigError("Setting moments is not fp32, bf16 or int8.");
  if (tokens.value_or(1) < 1 || accumulate.value_or(1) < 1) {
    throw ConfigError("The settings tokens and accumulate must be 1 or more, or be left out.");
  }
  if (slice_tokens.value_or(1) < 1) {
    throw ConfigError("The setting slice_tokens must be 1 or more, or be left out.");
  }
  if (lockstep && (*lockstep < 1 || *lockstep > kLargestGroup)) {
    throw ConfigError(fmt::format("Setting lockstep: {} is not auto, or a count from 1 to {}.",
                                  *lockstep, kLargestGroup));
  }
  if (!(timeout > 0 && timeout <= kLongestTimeout)) {
    throw ConfigError(fmt::format("Setting timeout: {} is not between 0 and {} seconds.", timeout,
                                  kLongestTimeout));
  }
  for (const auto& [name, tier] : {std::pair{"weights", weights},
                                   {"gradients", gradients},
                                   {"optimizer", optimizer},
                                   {"activations", activations}}) {
    if (tier == Tier::Nvme && nvme_dirs.empty()) {
      throw ConfigError(fmt::format(
          "{}=nvme needs scratch space. Set nvme_dirs to a directory on each drive.", name));
    }
  }
}

}  // namespace overspill
