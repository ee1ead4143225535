#include "overspill/engine.h"

#include <fmt/core.h>

#include <atomic>
#include <cstring>

#include "offload/interrupt.h"
#include "overspill/interrupt.h"
#include "src/checkpoint/save_and_load.h"
#include "src/engine/session.h"
#include "src/trace/diagnosis.h"
#include "src/trace/perfetto.h"
#include "src/weights/weight_files.h"

namespace overspill {
namespace {

using detail::OpenEngine;
using detail::Session;

/// Refuses a stream that is being captured. Replaying the CUDA graph would skip the engine's
/// ordering, and use whatever is in a slot by then.
Stream uncaptured(OpenEngine& open, Stream stream) {
  if (!open.platform.hardware().device.is_capturing(stream)) return stream;
  throw UsageError(
      "The engine's calls cannot be captured in a CUDA graph. Make them outside the capture, and "
      "capture only your own work on a lease.");
}

/// Runs a call that needs the weights.
template <typename Call>
auto once_loaded(Session& session, const Call& call) {
  return session.run([&](OpenEngine& open) {
    if (!open.state.has_weights()) {
      throw UsageError(
          "The engine has no weights yet, or a load has failed. Call load_weights or load.");
    }
    return call(open);
  });
}

/// Runs a call that needs every gradient to be in.
template <typename Call>
auto between_submissions(Session& session, const Call& call) {
  return once_loaded(session, [&](OpenEngine& open) {
    open.passes.require_no_open_gradients();
    open.passes.submit_held();
    return call(open);
  });
}

/// Runs a call that ends a step.
template <typename Call>
StepResult ending_step(Session& session, const Call& call) {
  return between_submissions(session, [&](OpenEngine& open) {
    const StepResult result = call(open);
    open.journal.note_step(open.activity());
    return result;
  });
}

/// Runs a call that waits for pending work.
template <typename Call>
void forcing(OpenEngine& open, const Call& call) {
  const double start = open.activity().seconds;
  call();
  open.journal.note_forced_wait(open.activity().seconds - start);
}

/// Runs a call whose time is no part of a step's.
template <typename Call>
void outside_steps(Session& session, const Call& call) {
  session.run([&](OpenEngine& open) {
    const detail::Activity before = open.state.has_weights() ? open.activity() : open.unloaded_at;
    call(open);
    open.journal.leave_out(before, open.unloaded_at = open.activity());
  });
}

std::function<void()> returning_to(const std::shared_ptr<Session>& session,
                                   std::function<void(OpenEngine&)> how) {
  return [engine = std::weak_ptr(session), how = std::move(how)] {
    if (const std::shared_ptr<Session> alive = engine.lock()) alive->give_back(how);
  };
}

ModelSpec model_of(Session& session) {
  return session.run([](OpenEngine& open) { return open.layout.model(); });
}

void settle_edits(OpenEngine& open, std::span<const WholeArray> arrays) {
  Group group;
  for (const WholeArray& array : arrays) group.tensors.push_back(array.tensor);
  open.state.settle_edits({&group, 1});
}

}  // namespace

Engine::Engine(ModelSpec model, const Config& config, const World& world)
    : Engine(detail::Backends().open(std::move(model), config, world)) {}

Engine detail::Backends::open(ModelSpec model, const Config& config, const World& world) const {
  return Engine(std::make_shared<Session>(std::move(model), config, world, *this));
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Session& Engine::session() const {
  if (!session_) throw UsageError("This engine has been moved from.");
  return *session_;
}

void Engine::load_weights(const WeightSource& source, std::span<const TensorId> from_rank_0) {
  outside_steps(session(), [&](OpenEngine& open) {
    if (open.state.has_weights())
      throw UsageError("The weights are loaded already. Use write to change one.");
    try {
      open.state.load(source, from_rank_0);
    } catch (...) {
      session().fail(std::current_exception());  // Whatever the source threw, the load is torn.
    }
  });
}

void Engine::load_weights(const std::filesystem::path& path) {
  load_weights(detail::open_weights(path, model_of(session())));
}

Weights Engine::fetch(std::size_t unit, Stream stream) {
  return once_loaded(session(), [&](OpenEngine& open) {
    const detail::Passes::Fetched fetched = open.passes.fetch(unit, uncaptured(open, stream));
    return Weights(
        open.passes.tensors(fetched),
        returning_to(session_, [fetched](OpenEngine& open) { open.passes.give_back(fetched); }));
  });
}

Gradients Engine::gradients(std::size_t unit, Stream stream) {
  static std::atomic<std::size_t> tickets = 0;
  return once_loaded(session(), [&](OpenEngine& open) {
    open.passes.open_gradients(unit, uncaptured(open, stream));
    const std::size_t ticket = open.gradient_ticket = ++tickets;
    Gradients lease(open.passes.gradient_tensors(),
                    returning_to(session_, [ticket](OpenEngine& open) {
                      if (open.gradient_ticket != ticket) return;
                      open.gradient_ticket = 0;
                      open.passes.drop_gradients();
                    }));
    lease.written_.resize(lease.tensors().size());
    lease.ticket_ = ticket;
    return lease;
  });
}

void Engine::submit(Gradients gradients, Submission submission) {
  once_loaded(session(), [&](OpenEngine& open) {
    if (gradients.tensors().empty() || gradients.ticket_ != open.gradient_ticket) {
      throw UsageError("This lease has been given back already, or is another engine's.");
    }
    open.gradient_ticket = 0;
    open.passes.submit(gradients.written_, {}, submission);
  });
}

void Engine::submit(std::size_t unit, std::span<const void* const> gradients, Stream stream,
                    Submission submission) {
  once_loaded(session(), [&](OpenEngine& open) {
    const UnitSpec& spec = open.layout.unit(unit);
    if (gradients.size() != spec.tensors.size()) {
      throw ConfigError(fmt::format("Unit '{}' has {} tensors, and {} gradients were given.",
                                    spec.name, spec.tensors.size(), gradients.size()));
    }
    std::vector<bool> used;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      used.push_back(gradients[index] != nullptr);
      if (used.back() && !spec.tensors[index].trainable) {
        throw UsageError(
            fmt::format("'{}' is frozen, so it takes no gradient.", spec.tensors[index].name));
      }
    }
    open.passes.open_gradients(unit, uncaptured(open, stream), true);
    open.passes.submit(used, gradients, submission);
  });
}

void Engine::submit_held(Submission submission) {
  once_loaded(session(), [&](OpenEngine& open) {
    open.passes.require_no_open_gradients();
    if (submission != Submission::Hold) open.passes.submit_held(submission);
  });
}

std::optional<Stash> Engine::put_away(std::span<const std::byte> buffer, Stream stream,
                                      StashOrder order) {
  return session().run([&](OpenEngine& open) -> std::optional<Stash> {
    auto ticket = open.schedules.activations.put_away(
        buffer.size(), uncaptured(open, stream),
        [&](const detail::Region& window, std::uint64_t offset) {
          open.executor.copy(open.executor.memory(window).data(), &buffer[offset], window.bytes,
                             stream);
        },
        order);
    if (!ticket) return std::nullopt;
    return Stash(std::move(ticket), buffer.size());
  });
}

void Engine::get_back(const Stash& stash, std::span<std::byte> buffer, Stream stream) {
  session().run([&](OpenEngine& open) {
    if (!stash.ticket_ || !open.schedules.activations.holds(*stash.ticket_)) {
      throw UsageError("This stash has been released already, or is another engine's.");
    }
    if (buffer.size() != stash.bytes()) {
      throw ConfigError(fmt::format("The stash has {} bytes, and the buffer for it has {}.",
                                    stash.bytes(), buffer.size()));
    }
    open.schedules.activations.get_back(*stash.ticket_, uncaptured(open, stream),
                                        [&](const detail::Region& window, std::uint64_t offset) {
                                          open.executor.copy(&buffer[offset],
                                                             open.executor.memory(window).data(),
                                                             window.bytes, stream);
                                        });
  });
}

void Engine::end_forward(Stream stream) {
  once_loaded(session(),
              [&](OpenEngine& open) { open.passes.end_forward(uncaptured(open, stream)); });
}

void Engine::end_backward(Stream stream) {
  between_submissions(
      session(), [&](OpenEngine& open) { open.passes.end_backward(uncaptured(open, stream)); });
}

void Engine::fence(Stream stream) {
  session().run([&](OpenEngine& open) { open.executor.fence(uncaptured(open, stream)); });
}

double Engine::clip_grad_norm(double max_norm, Stream stream) {
  return between_submissions(session(), [&](OpenEngine& open) {
    return open.steps.clip(max_norm, uncaptured(open, stream));
  });
}

double Engine::grad_norm(std::span<const TensorId> tensors, Stream stream) {
  return between_submissions(session(), [&](OpenEngine& open) {
    return open.gradients.norm(tensors, uncaptured(open, stream));
  });
}

void Engine::scale_gradients(std::span<const TensorId> tensors, std::span<const double> factors) {
  between_submissions(session(), [&](OpenEngine& open) { open.steps.scale(tensors, factors); });
}

void Engine::write_gradient(TensorId tensor, std::span<const float> values, Stream stream) {
  between_submissions(session(), [&](OpenEngine& open) {
    forcing(open, [&] { open.gradients.write(tensor, values, uncaptured(open, stream)); });
  });
}

void Engine::copy_out(std::span<const WholeArray> arrays, std::span<const WholeArray> next,
                      Stream stream) {
  between_submissions(session(), [&](OpenEngine& open) {
    settle_edits(open, arrays);
    open.whole_arrays.copy_out(arrays, next, uncaptured(open, stream));
  });
}

void Engine::copy_in(std::span<const WholeArray> arrays, Stream stream) {
  between_submissions(session(), [&](OpenEngine& open) {
    settle_edits(open, arrays);
    open.whole_arrays.copy_in(arrays, uncaptured(open, stream));
  });
}

double Engine::gradient_scale(TensorId tensor) const {
  return session().run([&](OpenEngine& open) {
    return open.schedules.gradients->scale(open.layout.position(tensor).flat);
  });
}

StepResult Engine::step(std::span<const Group> groups, Stream stream) {
  return ending_step(session(), [&](OpenEngine& open) {
    open.state.settle_edits(groups);
    return open.steps.step(groups, uncaptured(open, stream));
  });
}

void Engine::begin_step(std::span<const Group> groups) {
  once_loaded(session(), [&](OpenEngine& open) {
    open.passes.require_no_open_gradients();  // A held sum stays: its group may be at the head.
    open.state.settle_edits(groups);
    open.steps.begin(groups);
  });
}

StepResult Engine::finish_step(Stream stream) {
  return ending_step(session(),
                     [&](OpenEngine& open) { return open.steps.finish(uncaptured(open, stream)); });
}

void Engine::abandon_step() {
  session().run_if_open([](OpenEngine& open) {
    if (open.executor.health().failure || !open.steps.in_backward()) return;
    open.steps.abandon();
    open.passes.drop_held();
  });
}

bool Engine::has_gradient(TensorId tensor) const {
  return session().run([&](OpenEngine& open) -> bool {
    return open.steps.has_gradient(open.layout.position(tensor)) ||
           open.passes.holds_gradient_of(tensor);
  });
}

bool Engine::gradient_is_defined(TensorId tensor) const {
  return session().run([&](OpenEngine& open) {
    return open.steps.gradient_is_defined(open.layout.position(tensor)) ||
           open.passes.holds_gradient_of(tensor);
  });
}

void Engine::reset_optimizer(std::span<const TensorId> tensors) {
  once_loaded(session(), [&](OpenEngine& open) {
    open.steps.require_ready("reset_optimizer");
    open.steps.settle_counts();
    open.state.reset_moments(tensors);
  });
}

void Engine::write_moments(TensorId tensor, std::span<const float> first,
                           std::span<const float> second, std::uint64_t steps) {
  once_loaded(session(), [&](OpenEngine& open) {
    open.steps.require_ready("write_moments");
    open.steps.settle_counts();
    open.state.write_moments(tensor, first, second, steps);
  });
}

void Engine::zero_grad() {
  session().run([](OpenEngine& open) {
    open.steps.zero_grad(trainable_tensors(open.layout.model()), Reset::Drop);
    open.passes.drop_held();
  });
}

void Engine::zero_grad(std::span<const TensorId> tensors, Reset reset) {
  session().run([&](OpenEngine& open) {
    open.passes.require_no_held_sum();
    open.steps.zero_grad(tensors, reset);
  });
}

void Engine::read(TensorId tensor, Field field, DType dtype, std::span<std::byte> out,
                  std::uint64_t first, Stream stream) {
  if (field == Field::Gradient) {
    return between_submissions(session(), [&](OpenEngine& open) {
      forcing(open,
              [&] { open.gradients.read(tensor, dtype, out, first, uncaptured(open, stream)); });
    });
  }
  once_loaded(session(), [&](OpenEngine& open) {
    open.steps.settle_counts();
    forcing(open, [&] { open.state.read(tensor, field, dtype, out, first); });
  });
}

std::vector<std::vector<double>> Engine::grad_norms(Stream stream) {
  std::vector<std::vector<double>> norms;
  between_submissions(session(), [&](OpenEngine& open) {
    forcing(open, [&] { norms = open.gradients.norms(uncaptured(open, stream)); });
  });
  return norms;
}

void Engine::write(TensorId tensor, std::span<const std::byte> values) {
  once_loaded(session(),
              [&](OpenEngine& open) { forcing(open, [&] { open.state.write(tensor, values); }); });
}

std::uint64_t Engine::step_count(TensorId tensor) const {
  return session().run([&](OpenEngine& open) {
    return open.schedules.updates.step_count(open.layout.position(tensor));
  });
}

void Engine::save(const std::filesystem::path& directory, const Extras& extras,
                  const Progress& progress) {
  outside_steps(session(), [&](OpenEngine& open) {
    save_state(open.checkpoints, open.checkpoint_io, directory, extras, progress);
  });
}

Extras Engine::load(const std::filesystem::path& directory, const Progress& progress) {
  CheckedLoad checked = check_load(directory, LoadScope::Everything, progress);
  load(checked, progress);
  return std::move(checked.extras);
}

CheckedLoad Engine::check_load(const std::filesystem::path& directory, LoadScope scope,
                               const Progress& progress) {
  CheckedLoad checked;
  outside_steps(session(), [&](OpenEngine& open) {
    checked = check_state(open.checkpoints, open.checkpoint_io, directory, scope, progress);
  });
  return checked;
}

void Engine::load(CheckedLoad& checked, const Progress& progress) {
  outside_steps(session(), [&](OpenEngine& open) {
    load_state(open.checkpoints, open.checkpoint_io, checked, progress, open.warn);
  });
}

void Engine::export_weights(const std::filesystem::path& directory, std::optional<DType> dtype) {
  const detail::ExportSource source{
      rank(),
      [this](TensorId id, DType type, std::span<std::byte> out, std::uint64_t first) {
        read(id, Field::Weight, type, out, first);
      },
      [this](std::span<std::byte> bytes) { broadcast(bytes); }};
  detail::export_weights(source, model_of(session()), directory, dtype);
}

void Engine::broadcast(std::span<std::byte> bytes) {
  session().run([&](OpenEngine& open) {
    open.schedules.agreement.meet(fmt::format("a broadcast of {} bytes", bytes.size()));
    if (open.control != nullptr) open.control->broadcast(bytes, 0);
  });
}

std::vector<std::string> Engine::all_gather(const std::string& message) {
  return session().run(
      [&](OpenEngine& open) { return open.schedules.agreement.meet("an all-gather", message); });
}

void Engine::barrier() {
  session().run([](OpenEngine& open) { open.schedules.agreement.meet("a barrier"); });
}

double Engine::mean(double value) {
  return session().run([&](OpenEngine& open) {
    double sum = 0;
    const std::string mine(reinterpret_cast<const char*>(&value), sizeof value);
    for (const std::string& theirs : open.schedules.agreement.meet("a mean", mine)) {
      std::memcpy(&value, theirs.data(), sizeof value);
      sum += value;
    }
    return sum / open.layout.ranks();
  });
}

void Engine::synchronize() {
  session().run([](OpenEngine& open) {
    forcing(open, [&] {
      open.schedules.updates.run_all();
      open.executor.drain();
    });
  });
}

void Engine::close() {
  session().close();
}

void Engine::abort(const std::string& cause) {
  session().abort(cause);
}

int Engine::rank() const {
  return session().rank();
}

int Engine::world_size() const {
  return plan().ranks;
}

const Plan& Engine::plan() const {
  return session().plan();
}

Stats Engine::stats() const {
  return session().stats();
}

Report Engine::report(const std::optional<Machine>& assumed) const {
  return session().run([&](OpenEngine& open) {
    return make_report(open.journal.window(), open.layout, open.schedules.map, plan(), assumed);
  });
}

void Engine::start_trace() {
  session().run([](OpenEngine& open) { open.executor.start_trace(); });
}

void Engine::stop_trace(const std::filesystem::path& path) {
  std::optional<std::vector<detail::Span>> spans;
  ModelSpec model;
  // The timeline of a job that has failed is worth having too.
  session().run_if_open([&](OpenEngine& open) {
    spans = open.executor.stop_trace();
    model = open.layout.model();
  });
  if (!spans) throw UsageError("No trace is running. Start one, and stop it before close.");
  write_trace(path, *spans, model, rank());
}

std::span<std::byte> Engine::device_memory() const {
  return session().run([](OpenEngine& open) {
    return open.executor.memory({Tier::Device, 0, open.schedules.map.total_bytes[Tier::Device]});
  });
}

void interrupt() noexcept {
  offload::count_interrupt();
}

}  // namespace overspill
