#include "overspill/deepspeed.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "overspill/config.h"
#include "overspill/error.h"
#include "src/settings/json.h"
#include "src/settings/names.h"

namespace overspill {
namespace {

using detail::Json;

constexpr const char* kWhat = "The DeepSpeed configuration";

/// Keys, by a word in their path, that only tune DeepSpeed's own engine.
constexpr std::array<std::pair<const char*, const char*>, 12> kNotNeeded{{
    {"aio.", "the engine picks its own block size and queue depth"},
    {"bucket_size buffer_ sub_group_size max_live_parameters max_reuse_distance max_in_cpu "
     "persistence_threshold module_granularity",
     "the planner sizes all buffers"},
    {"pin_memory fast_init pipeline overlap_comm contiguous_gradients reduce_scatter "
     "allgather_partitions round_robin use_multi_rank use_all_reduce memory_efficient "
     "zero_force_ds zero_allow_untested torch_adam fp32_optimizer_states ignore_unused "
     "legacy_stage1 immediate_grad_update check_grad_overflow",
     "the engine has one way of doing this"},
    {".ratio", "auto placement splits the state by the budgets"},
    {"gather_16bit gather_fp16 elastic_checkpoint load_from_fp32 checkpoint.",
     "checkpoints and exports always work on any number of ranks"},
    {"fp16. amp.", "bf16 and fp32 need no loss scaling"},
    {"activation_checkpointing.", "the trainer does this, and 'overspill train' always"},
    {"steps_per_print wall_clock memory_breakdown dump_state flops_profiler. comms_logger. "
     "tensorboard. wandb. csv_monitor. comet. log_trace",
     "see metrics.jsonl, Engine.report and Engine.trace"},
    {"prescale_gradients gradient_predivide sparse_gradients", "gradients are dense means"},
    {"warmup_min warmup_type cos_min last_batch_iteration",
     "warm-up is linear, and rates end at 0"},
    {"zero_hpz_partition_size mics_", "all ranks share the shards"},
    {"comment", "it is a comment"},
}};

/// Keys that would change the arithmetic if they were on.
constexpr std::array<std::pair<const char*, const char*>, 6> kImpossible{{
    {"fp16.enabled amp.enabled", "fp16 is not supported. Turn it off, and bf16 on"},
    {"zero_quantized", "weights and gradients are never quantised. Turn it off"},
    {"shared_parameters.enabled _quantization.enabled _pruning.enabled quantize_training.enabled",
     "training never quantises or prunes weights or activations. Turn it off"},
    {"layer_reduction.enabled progressive_layer_drop.enabled", "no layer is left out. Turn it off"},
    {"random_ltd.enabled", "no token is left out. Turn it off"},
    {"params.amsgrad params.maximize", "only plain AdamW is supported. Turn it off"},
}};

const char* reason_for(const std::string& path, const auto& table) {
  for (const auto& [words, reason] : table) {
    const std::string_view list = words;
    for (std::size_t at = 0; at < list.size();) {
      const std::string_view word = list.substr(at, list.find(' ', at) - at);
      if (path.find(word) != std::string::npos) return reason;
      at += word.size() + 1;
    }
  }
  return nullptr;
}

class Translator {
 public:
  explicit Translator(std::string_view json) { flatten("", detail::parse_object(json, kWhat)); }

  DeepSpeedTranslation run() {
    read_placement();
    read_batch_and_dtypes();
    read_optimizer();
    read_scheduler();
    DeepSpeedTranslation result{settings_.dump(), training_.dump(), {}, {}};
    for (const auto& [path, value] : values_) {
      if (!verdicts_.contains(path)) judge(path);
      result.account += fmt::format("{}: {}\n", Json(path).dump(), verdicts_[path]);
    }
    result.refusal = refusal_;
    return result;
  }

 private:
  void flatten(const std::string& prefix, const Json& object) {
    for (const auto& [key, value] : object.items()) {
      const std::string path = prefix + (key == "bfloat16" ? "bf16" : detail::folded(key));
      if (value.is_object() && !value.empty()) {
        flatten(path + ".", value);
      } else if (!values_.emplace(path, value).second) {
        throw ConfigError(fmt::format("{} has '{}' twice. Keep one.", kWhat, path));
      }
    }
  }

  std::string word(const std::string& path) const {
    const auto found = values_.find(path);
    return found == values_.end() ? "" : detail::folded(detail::text_of(found->second));
  }

  bool given(const std::string& path) const {
    const std::string text = word(path);
    return !text.empty() && text != "auto" && text != "null" && text != "{}";
  }

  [[noreturn]] void reject(const std::string& path, const char* wanted) const {
    throw ConfigError(fmt::format("{} has {:.80} for '{}'. It must be {}, or \"auto\".", kWhat,
                                  values_.at(path).dump(), path, wanted));
  }

  bool on(const std::string& path) const {
    if (!given(path) || word(path) == "false" || word(path) == "0") return false;
    if (word(path) != "true" && word(path) != "1") reject(path, "true or false");
    return true;
  }

  void use(const std::string& path, Json& target, const char* name, const Json& value) {
    target[name] = value;
    verdicts_[path] = fmt::format("used: {} = {}", name, value.dump());
  }

  void refuse(const std::string& path, const char* reason) {
    verdicts_[path] = fmt::format("refused: {}", reason);
    if (refusal_.empty()) refusal_ = fmt::format("{}'s '{}' is refused: {}.", kWhat, path, reason);
  }

  void use_amount(const std::string& path, const char* name) {
    if (!given(path)) return;
    const double amount = detail::number_in(values_.at(path)).value_or(-1);
    if (amount < 0) reject(path, "a number of 0 or more");
    use(path, training_, name, amount);
  }

  void use_count(const std::string& path, Json& target, const char* name, int least, int most) {
    if (!given(path)) return;
    const double count = detail::number_in(values_.at(path)).value_or(-1);
    if (count < least || count > most || count != std::floor(count)) {
      reject(path, fmt::format("a whole number from {} to {}", least, most).c_str());
    }
    use(path, target, name, static_cast<int>(count));
  }

  void read_offload(const std::string& section, const char* name) {
    const std::string path = section + ".device";
    if (!given(path)) return;
    const std::string device = word(path);
    if (device != "none" && device != "cpu" && device != "nvme") reject(path, "none, cpu or nvme");
    use(path, settings_, name, device == "none" ? "device" : device == "cpu" ? "host" : "nvme");
    if (device != "nvme" || !given(section + ".nvme_path")) return;
    Json directories = settings_.value("nvme_dirs", Json::array());
    const Json& directory = values_.at(section + ".nvme_path");
    if (!directory.is_string()) reject(section + ".nvme_path", "a path");
    if (directories.empty() || directories[0] != directory) directories.push_back(directory);
    use(section + ".nvme_path", settings_, "nvme_dirs", directories);
  }

  void read_placement() {
    const std::string zero = "zero_optimization.";
    use_count(zero + "stage", settings_, "stage", 0, 3);
    if (on("zero_optimization")) use("zero_optimization", settings_, "stage", 1);
    for (const char* old : {"cpu_offload", "cpu_offload_params", "cpu_offload_param"}) {
      const bool optimizer = old == std::string_view("cpu_offload");
      if (on(zero + old)) use(zero + old, settings_, optimizer ? "optimizer" : "weights", "host");
    }
    read_offload(zero + "offload_optimizer", "optimizer");
    if (settings_.value("stage", 3) == 3) read_offload(zero + "offload_param", "weights");
  }

  void read_batch_and_dtypes() {
    constexpr int kMost = 1'000'000'000;
    use_count("train_micro_batch_size_per_gpu", training_, "batch_size", 1, kMost);
    use_count("gradient_accumulation_steps", training_, "accumulate", 1, kMost);
    use_count("train_batch_size", training_, "global_batch_size", 1, kMost);
    use_amount("gradient_clipping", "max_grad_norm");
    if (given("bf16.enabled")) {
      use("bf16.enabled", training_, "dtype", on("bf16.enabled") ? "bf16" : "fp32");
    }
    for (const auto& [path, name] : {std::pair{"data_types.grad_accum_dtype", "gradient_dtype"},
                                     {"communication_data_type", "reduce_dtype"}}) {
      if (given(path)) use(path, settings_, name, word(path) == "fp32" ? "fp32" : "same");
    }
  }

  void read_optimizer() {
    const std::string params = "optimizer.params.";
    if (given("optimizer.type")) {
      verdicts_["optimizer.type"] = "used: AdamW";
      if (word("optimizer.type") != "adam" && word("optimizer.type") != "adamw") {
        refuse("optimizer.type", "only AdamW is supported");
      }
      if (!values_.contains(params + "weight_decay")) training_["weight_decay"] = 0.0;
    }
    for (const char* name : {"lr", "eps", "weight_decay"}) use_amount(params + name, name);
    if (const std::string path = params + "betas"; given(path)) {
      const Json& pair = values_.at(path);
      Json betas = Json::array();
      for (const Json& beta : pair) betas.push_back(detail::number_in(beta).value_or(-1));
      if (betas.size() != 2 || betas[0] < 0 || betas[1] < 0) reject(path, "two numbers");
      use(path, training_, "betas", betas);
    }
    if (const std::string path = params + "adam_w_mode"; given(path)) {
      verdicts_[path] = "used: AdamW";
      if (!on(path) && word("optimizer.type") == "adam" &&
          training_.value("weight_decay", 1.0) > 0) {
        refuse(path, "weight decay is always decoupled. Turn it on, or set weight_decay to 0");
      }
    }
    if (const std::string path = params + "bias_correction"; given(path)) {
      verdicts_[path] = "used: AdamW";
      if (!on(path)) refuse(path, "AdamW always corrects the bias. Turn it on");
    }
  }

  void read_scheduler() {
    const std::map<std::string, const char*> kinds{
        {"warmuplr", "constant"}, {"warmupdecaylr", "linear"}, {"warmupcosinelr", "cosine"}};
    if (!given("scheduler.type")) return;
    const auto kind = kinds.find(word("scheduler.type"));
    if (kind == kinds.end()) {
      training_["other_scheduler"] = values_.at("scheduler.type");
      verdicts_["scheduler.type"] = "refused: set --schedule, or use a scheduler of PyTorch";
      return;
    }
    use("scheduler.type", training_, "schedule", kind->second);
    use_amount("scheduler.params.warmup_max_lr", "lr");
    use_count("scheduler.params.warmup_num_steps", training_, "warmup_steps", 0, 1'000'000'000);
    use_count("scheduler.params.total_num_steps", training_, "steps", 1, 1'000'000'000);
  }

  void judge(const std::string& path) {
    // This section has no switch.
    if (path.starts_with("weight_quantization.") && !path.ends_with("enabled") && given(path)) {
      return refuse(path, "weights are quantised only as a frozen base. Remove the section");
    }
    const char* impossible = reason_for(path, kImpossible);
    if (impossible != nullptr && on(path)) return refuse(path, impossible);
    const char* reason = reason_for(path, kNotNeeded);
    if (impossible != nullptr || word(path) == "false") reason = "it is off";
    if (path.ends_with("nvme_path")) reason = "nothing there is on nvme";
    if (path.find("offload_param.") != std::string::npos && settings_.value("stage", 3) < 3) {
      reason = "it has no effect below stage 3";
    }
    if (reason == nullptr && !given(path)) reason = "it is left to the flags or the trainer";
    verdicts_[path] = reason != nullptr ? fmt::format("not needed here: {}", reason)
                                        : "refused: nothing here corresponds, so it has no effect";
  }

  std::map<std::string, Json> values_;
  std::map<std::string, std::string> verdicts_;
  Json settings_ = Json::object();
  Json training_ = Json::object();
  std::string refusal_;
};

}  // namespace

bool DeepSpeedTranslation::applies_to(std::string_view json) {
  const Json file = detail::parse_object(json, "The settings");
  constexpr std::array kMainKeys{"zero_optimization",
                                 "train_batch_size",
                                 "gradient_clipping",
                                 "train_micro_batch_size_per_gpu",
                                 "gradient_accumulation_steps",
                                 "bf16",
                                 "bfloat16",
                                 "fp16",
                                 "aio",
                                 "compression_training",
                                 "quantize_training",
                                 "scheduler"};
  return file.value("optimizer", Json()).is_object() ||
         std::any_of(kMainKeys.begin(), kMainKeys.end(),
                     [&](auto key) { return file.contains(key); });
}

DeepSpeedTranslation DeepSpeedTranslation::of(std::string_view json) {
  return Translator(json).run();
}

Config Config::from_deepspeed(const std::filesystem::path& path) {
  std::string text;
  try {
    text = detail::read_small_file(path, detail::kLongestSettings);
  } catch (const Error& cause) {
    throw ConfigError(fmt::format("Cannot read '{}': {}.", path.string(), cause.what()));
  }
  const DeepSpeedTranslation translation = DeepSpeedTranslation::of(text);
  fmt::print(stderr, "{}", translation.account);
  if (!translation.refusal.empty()) throw ConfigError(translation.refusal);
  Config config;
  config.set_json(translation.settings);
  return config;
}

}  // namespace overspill
