#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "overspill/checkpoint.h"
#include "overspill/config.h"
#include "overspill/lease.h"
#include "overspill/machine.h"
#include "overspill/model.h"
#include "overspill/plan.h"
#include "overspill/report.h"
#include "overspill/stash.h"
#include "overspill/stats.h"
#include "overspill/stream.h"
#include "overspill/world.h"

namespace overspill {

namespace detail {
class Session;
struct Backends;
}  // namespace detail

/// Writes elements of a tensor, from `first` on and in the tensor's dtype, until `out` is full.
/// `out` is host memory that is yours until the function returns.
using WeightSource =
    std::function<void(TensorId tensor, std::uint64_t first, std::span<std::byte> out)>;

/// Whether this step can bring more gradients for the unit, or more reads of its weights.
///
/// `Hold` is for lockstep, where a group of micro-batches goes through a unit on one fetch. The
/// gradient stays on the device, and the unit's next ones are added to it in `gradient_dtype`. The
/// sum is reduced and stored once, with the first submission that is not `Hold`. Gradients for
/// another unit, and calls that need all gradients, submit it too. If `Plan::lockstep` is 1, `Hold`
/// means `MoreMayFollow`.
enum class Submission : std::uint8_t { MoreMayFollow, Last, Hold };

/// `Drop` is PyTorch's `grad = None`: the tensor sits the next step out. `Zero` is `grad.zero_()`:
/// a tensor that has had a gradient takes the next step, with zeros if it gets no other.
enum class Reset : std::uint8_t { Drop, Zero };

struct StepResult {
  double grad_norm = 0;  ///< Of the gradients as applied, so after any clipping.
  bool skipped = false;  ///< The norm was not finite, and no state changed.
};

/// Holds a model's weights, gradients and optimizer state across device memory, host memory and
/// NVMe, sharded over the ranks, and lends the trainer one unit at a time.
///
/// Every rank makes the calls marked [all ranks], in the same order. Between those, ranks may
/// fetch and submit different units. Calls may come from any thread, and run one at a time.
/// A call from one of the engine's own callbacks throws UsageError, and so does one on a stream
/// that is being captured in a CUDA graph.
///
/// The first failure of a drive, a device or a rank is thrown by that call or the next, and by
/// every later one. ConfigError, UsageError and NonFiniteError leave the engine usable, and so
/// does a failure of the files of a save, a load or an export.
///
/// A watchdog keeps `Config::timeout` while the trainer is outside the engine. If a rank is lost or
/// the device is stuck, and the trainer stays blocked, it prints the cause and ends the process.
class Engine {
 public:
  /// [all ranks] Plans the job and reserves all of its memory and disk space, or throws.
  Engine(ModelSpec model, const Config& config, const World& world = {});

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// [all ranks] Fills the weights, once, before any other use. A rank asks only for its shard,
  /// except that rank 0 supplies all of the tensors in `from_rank_0`.
  void load_weights(const WeightSource& source, std::span<const TensorId> from_rank_0 = {});

  /// [all ranks] The same from a safetensors file, or a directory of them, in fp32, bf16 or fp16.
  /// A tensor of `DType::Bytes` must be stored in its `element_type`.
  void load_weights(const std::filesystem::path& path);

  /// Lends a unit's newest weights, and prefetches the units that followed it last time.
  Weights fetch(std::size_t unit, Stream stream = {});

  /// Lends memory to write a unit's gradients in. Hold one such lease at a time.
  Gradients gradients(std::size_t unit, Stream stream = {});

  /// Averages the gradients over the ranks and adds them to what the engine holds.
  void submit(Gradients gradients, Submission submission = Submission::MoreMayFollow);

  /// The same from your own device memory: a pointer for each tensor of the unit, in the tensor's
  /// dtype, or null for none. They are copied on `stream`, so free them in that stream's order.
  void submit(std::size_t unit, std::span<const void* const> gradients, Stream stream = {},
              Submission submission = Submission::MoreMayFollow);

  /// Submits the sum that `Submission::Hold` has kept, if there is one. It is for a trainer that
  /// learns only afterwards which of a group's gradients was the unit's last.
  void submit_held(Submission submission = Submission::MoreMayFollow);

  /// Copies activations from your device memory to the host or the drives. The buffer is read on
  /// `stream`, so free it in that stream's order. If the plan has no space left, this returns
  /// nothing, and you keep the buffer. See `Config::activations`.
  [[nodiscard]] std::optional<Stash> put_away(std::span<const std::byte> buffer, Stream stream = {},
                                              StashOrder order = {});

  /// Copies it back to your device memory on `stream`, as often as you like. It also prefetches
  /// the buffers that were put away before it, so get them back in reverse or in `StashOrder`.
  void get_back(const Stash& stash, std::span<std::byte> buffer, Stream stream = {});

  /// [all ranks] Ends a pass. Work queued on `stream` from now on waits for the engine's
  /// collectives so far. Each later collective waits for the stream of the call that starts it.
  /// Make your own NCCL calls only after one of these, `clip_grad_norm` or `step`, and before the
  /// next `fetch` or `submit`. Otherwise they are optional.
  void end_forward(Stream stream = {});
  void end_backward(Stream stream = {});

  /// Orders `stream` as `end_forward` does, but does not wait for other ranks. Use it before a
  /// collective of your own only if all ranks have made the same fetches and submissions.
  void fence(Stream stream = {});

  /// [all ranks] As PyTorch's `clip_grad_norm_`. Returns the global norm before clipping.
  double clip_grad_norm(double max_norm, Stream stream = {});

  /// [all ranks] The L2 norm of these tensors' gradients together. It reads none, unless only some
  /// of a unit's gradients are listed.
  double grad_norm(std::span<const TensorId> tensors, Stream stream = {});

  /// [all ranks] Multiplies each tensor's gradient by its factor. After a norm has been taken, one
  /// factor for all of a unit moves no bytes.
  void scale_gradients(std::span<const TensorId> tensors, std::span<const double> factors);

  /// [all ranks] Replaces the tensor's `Field::Gradient`. All ranks give the same host values.
  void write_gradient(TensorId tensor, std::span<const float> values, Stream stream = {});

  /// [all ranks] For an optimizer that needs whole tensors: copies arrays to the ranks that give
  /// memory for them, on `stream`. Update them there, `copy_in` the results, and then call `step`
  /// with `Rule::Own`. All ranks list the same arrays. Those in `next` are prefetched.
  void copy_out(std::span<const WholeArray> arrays, std::span<const WholeArray> next = {},
                Stream stream = {});
  void copy_in(std::span<const WholeArray> arrays, Stream stream = {});

  /// What to multiply a tensor's `Part::Gradient` by, to get its mean after any clipping.
  double gradient_scale(TensorId tensor) const;

  /// [all ranks] Takes a step, and consumes the gradients of the groups' tensors. It waits
  /// only for the norm: the updates overlap the next passes. Give back all leases first.
  /// A step whose norm is not finite is skipped; the tenth in a row throws NonFiniteError.
  StepResult step(std::span<const Group> groups, Stream stream = {});

  /// [all ranks] Starts a step that runs inside the coming backward pass, without clipping. A unit
  /// submitted as `Last` is updated once its lease is back, and the others by `finish_step`.
  void begin_step(std::span<const Group> groups);

  /// [all ranks] Ends that step. Shards whose gradients were not finite keep their state, the
  /// others take the step, and every rank throws NonFiniteError. Training can go on.
  StepResult finish_step(Stream stream = {});

  /// Gives that step up, after an error of your own. Give back all leases first. If any unit has
  /// been updated by then, those units keep their step, and the groups' gradients are dropped.
  void abandon_step();

  /// After `end_backward`, all ranks give the same answer.
  bool has_gradient(TensorId tensor) const;

  /// Whether the tensor has had a gradient since the last `Reset::Drop`, even one that a step has
  /// consumed. In PyTorch its `grad` would not be `None`.
  bool gradient_is_defined(TensorId tensor) const;

  /// [all ranks] Zeroes the tensors' moments and step counts, as a new optimizer has them.
  void reset_optimizer(std::span<const TensorId> tensors);

  /// [all ranks] Replaces a tensor's moments and step count. All ranks give the same host values,
  /// and an empty span stands for zeros. Compact moments are rounded.
  void write_moments(TensorId tensor, std::span<const float> first, std::span<const float> second,
                     std::uint64_t steps);

  /// [all ranks] Forgets the gradients of all tensors, or of some. Only the first form may be
  /// called while a sum is held, and drops that too.
  void zero_grad();
  void zero_grad(std::span<const TensorId> tensors, Reset reset = Reset::Drop);

  /// [all ranks] Copies elements of a tensor, from `first` on, to host memory on every rank. For
  /// a bf16 tensor, `Weight` in fp32 is the master weight. Compact moments are decoded. A tensor
  /// of `DType::Bytes` is read only as that.
  ///
  /// `Gradient` is what a step would use now: the mean over the ranks, after any clipping, and
  /// zero for a tensor that has none. Read it between backward and step, or it throws UsageError.
  /// Only that field needs `stream`, which it orders as `end_backward` does.
  void read(TensorId tensor, Field field, DType dtype, std::span<std::byte> out,
            std::uint64_t first = 0, Stream stream = {});

  /// [all ranks] The L2 norm of each tensor's `Gradient`, by unit and tensor. It copies no gradient
  /// off the device. Neither this nor `read` changes the results of training.
  std::vector<std::vector<double>> grad_norms(Stream stream = {});

  /// [all ranks] Replaces a tensor's weights with rank 0's `values`: host memory, in its dtype.
  /// Writing the earlier weights back before the next step restores a bf16 tensor's master too.
  void write(TensorId tensor, std::span<const std::byte> values);

  /// How many updates the tensor has had.
  std::uint64_t step_count(TensorId tensor) const;

  /// [all ranks] Writes a checkpoint of all state, between steps. It is durable on return, and
  /// until then an earlier one in the directory stays whole. All ranks must see the directory.
  void save(const std::filesystem::path& directory, const Extras& extras = {},
            const Progress& progress = {});

  /// [all ranks] Replaces all state, from any number of ranks, stage and placement, and takes the
  /// place of `load_weights`. An engine that has weights reads the checkpoint twice, so that damage
  /// leaves it as it was. Moments that were saved in another type are converted, with a warning.
  Extras load(const std::filesystem::path& directory, const Progress& progress = {});

  /// [all ranks] `load` in two calls, for a trainer that must first accept the extras or check
  /// other engines. `check_load` changes nothing. Once `load` has begun to replace weights, it
  /// holds back an exception from `progress` until it is done. If the drive fails by then, the
  /// engine has no weights until another load succeeds.
  CheckedLoad check_load(const std::filesystem::path& directory,
                         LoadScope scope = LoadScope::Everything, const Progress& progress = {});
  void load(CheckedLoad& checked, const Progress& progress = {});

  /// [all ranks] Writes the weights as sharded safetensors, by default in their own dtypes.
  void export_weights(const std::filesystem::path& directory, std::optional<DType> dtype = {});

  /// [all ranks] Copies rank 0's host memory to the other ranks.
  void broadcast(std::span<std::byte> bytes);

  /// [all ranks] Every rank's short message, in rank order.
  std::vector<std::string> all_gather(const std::string& message);

  /// [all ranks] Waits until every rank has called it, and serves their fetches meanwhile. Call it
  /// before you wait for other ranks outside the engine, where this rank would serve none.
  void barrier();

  /// [all ranks] The mean over the ranks, of a loss for instance.
  double mean(double value);

  /// Runs the updates that `step` left pending, and waits for all work.
  void synchronize();

  /// [all ranks] Gives back all memory, threads and files. The destructor does so too, but does
  /// not wait for the other ranks.
  void close();

  /// Closes at once, after an error of your own. The other ranks throw RankError with the cause.
  void abort(const std::string& cause);

  int rank() const;
  int world_size() const;
  const Plan& plan() const;
  Stats stats() const;

  /// Where the time went. A link is reported as slow if it runs at under half of its rate in
  /// `assumed`. Without that, the slowest rates that are common are assumed.
  Report report(const std::optional<Machine>& assumed = {}) const;

  /// Records this rank's lanes between the two calls, as a timeline for ui.perfetto.dev.
  void start_trace();
  void stop_trace(const std::filesystem::path& path);

  /// The one allocation that every lease points into, for a framework to wrap once.
  std::span<std::byte> device_memory() const;

 private:
  friend struct detail::Backends;
  explicit Engine(std::shared_ptr<detail::Session> session) : session_(std::move(session)) {}

  detail::Session& session() const;

  std::shared_ptr<detail::Session> session_;
};

}  // namespace overspill
