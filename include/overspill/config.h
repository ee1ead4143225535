#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/dtype.h"
#include "overspill/model.h"
#include "overspill/tier.h"
#include "overspill/workload.h"

namespace overspill {

enum class DeviceKind : std::uint8_t { Auto, Cuda, Cpu };
enum class Precision : std::uint8_t { Same, Float32 };
enum class IoBackend : std::uint8_t { Auto, IoUring, Threads };
enum class UpdateOn : std::uint8_t { Auto, Host, Device };
enum class WriteMoments : std::uint8_t { Auto, Forward, Backward };

using WarningHandler = std::function<void(const std::string&)>;

/// Is called now and then with this rank's bytes so far, and its total. It must not call the
/// engine.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// The engine's settings. An empty optional means `auto`. See docs/settings.md.
struct Config {
  std::optional<int> stage;
  std::optional<Tier> weights;
  std::optional<Tier> gradients;
  std::optional<Tier> optimizer;
  DeviceKind device = DeviceKind::Auto;
  std::optional<std::uint64_t> device_memory;      ///< For each device.
  std::optional<std::uint64_t> activation_memory;  ///< Of each device, left to the trainer.
  std::optional<std::uint64_t> host_memory;        ///< For all ranks of a machine together.
  std::vector<std::filesystem::path> nvme_dirs;
  Precision gradient_dtype = Precision::Same;
  Precision reduce_dtype = Precision::Same;
  IoBackend io = IoBackend::Auto;
  double timeout = 1800;  ///< Seconds without progress before a wait becomes an error.

  /// Is called for each fallback while the engine is built, and for a load that converts moments.
  /// The default prints to standard error.
  WarningHandler on_warning;

  /// CUDA's number of the GPU to use. The default is the local rank's GPU, or in a job of one rank
  /// the thread's current one. As text it is part of `device`, such as "cuda:1".
  std::optional<int> gpu;

  /// Where optimizer state that lives off the device is updated. `Auto` may use both at once.
  UpdateOn update = UpdateOn::Auto;

  /// When `step` writes moments that live off the device. `Forward` writes them with the new
  /// weights, and `Backward` in a second pass. `Auto` chooses for each unit.
  WriteMoments write_moments = WriteMoments::Auto;

  // Hints for the planner. The trainer may depart from them, but see `Plan::weight_leases`.
  std::optional<std::uint64_t> tokens;  ///< In one rank's micro-batch.
  std::optional<int> accumulate;        ///< Micro-batches in a step.
  std::filesystem::path machine;        ///< A machine file. Without one, rates are nominal.
  std::optional<Workload> workload;     ///< If set, it replaces `tokens` and `accumulate`.

  /// bf16 and int8 moments change results a little, so the planner never chooses them.
  MomentType moments = MomentType::Float32;

  /// Where `Engine::put_away` keeps activations. `auto` leaves on the device what fits, and moves
  /// nothing without `tokens` or `workload`.
  std::optional<Tier> activations;

  /// Reports the progress of reserving and pinning host memory while the engine is built. That
  /// takes minutes for a terabyte.
  Progress on_pinning;

  /// How many micro-batches go through a unit on one fetch: see `Submission::Hold`. 1 is one after
  /// another. `auto` is the planner's choice, and 1 without hints. It sets the order of sums.
  std::optional<int> lockstep;

  /// The default's room also serves any optimizer that needs no more.
  Algorithm algorithm = Algorithm::AdamW;

  /// The most tokens that an MLP or a norm works on at once. The trainer applies it, and the Python
  /// package does. `auto` slices only where a job needs the memory.
  std::optional<int> slice_tokens;

  /// Sets one setting from text, as a flag gives it. `nvme_dirs` gains one directory.
  void set(std::string_view name, std::string_view value);

  /// Sets every setting that a JSON object names.
  void set_json(std::string_view json);

  /// The stage and placement of a DeepSpeed JSON file. What became of each key is printed to
  /// standard error. `DeepSpeedTranslation` has the rest.
  static Config from_deepspeed(const std::filesystem::path& path);

  /// Throws ConfigError if the settings are out of range or contradict each other.
  void validate() const;
};

}  // namespace overspill
