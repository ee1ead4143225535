#include "overspill/engine.h"

#include <fmt/core.h>

#include <atomic>
#include <cstring>

#include "src/checkpoint/save_and_load.h"
#include "src/checkpoint/weight_files.h"
#include "src/engine/session.h"
#include "src/trace/diagnosis.h"
#include "src/trace/perfetto.h"

namespace overspill {
namespace {

using detail::Machinery;
using detail::Session;

/// Runs a call that needs the weights.
template <typename Call>
auto once_loaded(Session& session, const Call& call) {
  return session.run([&](Machinery& m) {
    if (!m.loaded) {
      throw UsageError(
          "The engine has no weights yet, or a load has failed. Call load_weights or load.");
    }
    return call(m);
  });
}

/// Runs a call that needs every gradient to be in.
template <typename Call>
auto between_submissions(Session& session, const Call& call) {
  return once_loaded(session, [&](Machinery& m) {
    m.passes.require_no_open_gradients();
    return call(m);
  });
}

/// Runs a call that ends a step.
template <typename Call>
StepResult ending_step(Session& session, const Call& call) {
  return between_submissions(session, [&](Machinery& m) {
    const StepResult result = call(m);
    m.journal.note_step(m.activity());
    return result;
  });
}

/// Runs a call that waits for pending work.
template <typename Call>
void forcing(Machinery& m, const Call& call) {
  const double start = m.activity().seconds;
  call();
  m.journal.note_forced_wait(m.activity().seconds - start);
}

/// Runs a call whose time is no part of a step's.
template <typename Call>
void outside_steps(Session& session, const Call& call) {
  session.run([&](Machinery& m) {
    const detail::Activity before = m.loaded ? m.activity() : m.unloaded_at;
    call(m);
    m.journal.leave_out(before, m.unloaded_at = m.activity());
  });
}

std::function<void()> returning_to(const std::shared_ptr<Session>& session,
                                   std::function<void(Machinery&)> how) {
  return [engine = std::weak_ptr(session), how = std::move(how)] {
    if (const std::shared_ptr<Session> alive = engine.lock()) alive->give_back(how);
  };
}

ModelSpec model_of(Session& session) {
  return session.run([](Machinery& m) { return m.layout.model(); });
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
  outside_steps(session(), [&](Machinery& m) {
    if (m.loaded) throw UsageError("The weights are loaded already. Use write to change one.");
    try {
      m.state.load(source, from_rank_0);
    } catch (...) {
      session().fail(std::current_exception());  // Whatever the source threw, the load is torn.
    }
    m.loaded = true;
  });
}

void Engine::load_weights(const std::filesystem::path& path) {
  load_weights(detail::open_weights(path, model_of(session())));
}

Weights Engine::fetch(std::size_t unit, Stream stream) {
  return once_loaded(session(), [&](Machinery& m) {
    const detail::Passes::Fetched fetched = m.passes.fetch(unit, stream);
    return Weights(m.passes.tensors(fetched), returning_to(session_, [fetched](Machinery& m) {
                     m.passes.give_back(fetched);
                   }));
  });
}

Gradients Engine::gradients(std::size_t unit, Stream stream) {
  static std::atomic<std::size_t> tickets = 0;
  return once_loaded(session(), [&](Machinery& m) {
    m.passes.open_gradients(unit, stream);
    const std::size_t ticket = m.gradient_ticket = ++tickets;
    Gradients lease(m.passes.gradient_tensors(), returning_to(session_, [ticket](Machinery& m) {
                      if (m.gradient_ticket != ticket) return;
                      m.gradient_ticket = 0;
                      m.passes.drop_gradients();
                    }));
    lease.written_.resize(lease.tensors().size());
    lease.ticket_ = ticket;
    return lease;
  });
}

void Engine::submit(Gradients gradients, Submission submission) {
  once_loaded(session(), [&](Machinery& m) {
    if (gradients.tensors().empty() || gradients.ticket_ != m.gradient_ticket) {
      throw UsageError("This lease has been given back already, or is another engine's.");
    }
    m.gradient_ticket = 0;
    m.passes.submit(gradients.written_, {}, submission);
  });
}

void Engine::submit(std::size_t unit, std::span<const void* const> gradients, Stream stream,
                    Submission submission) {
  once_loaded(session(), [&](Machinery& m) {
    const UnitSpec& spec = m.layout.unit(unit);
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
    m.passes.open_gradients(unit, stream);
    m.passes.submit(used, gradients, submission);
  });
}

void Engine::end_forward(Stream stream) {
  once_loaded(session(), [&](Machinery& m) { m.passes.end_forward(stream); });
}

void Engine::end_backward(Stream stream) {
  between_submissions(session(), [&](Machinery& m) { m.passes.end_backward(stream); });
}

void Engine::fence(Stream stream) {
  session().run([&](Machinery& m) { m.executor.fence(stream); });
}

double Engine::clip_grad_norm(double max_norm, Stream stream) {
  return between_submissions(session(),
                             [&](Machinery& m) { return m.steps.clip(max_norm, stream); });
}

StepResult Engine::step(std::span<const Group> groups, Stream stream) {
  return ending_step(session(), [&](Machinery& m) { return m.steps.step(groups, stream); });
}

void Engine::begin_step(std::span<const Group> groups) {
  between_submissions(session(), [&](Machinery& m) { m.steps.begin(groups); });
}

StepResult Engine::finish_step(Stream stream) {
  return ending_step(session(), [&](Machinery& m) { return m.steps.finish(stream); });
}

void Engine::abandon_step() {
  session().run_if_open([](Machinery& m) { m.steps.abandon(); });
}

bool Engine::has_gradient(TensorId tensor) const {
  return session().run([&](Machinery& m) -> bool {
    const auto [flat, member] = m.layout.position(tensor);
    return m.context.gradients.used(flat)[member];
  });
}

void Engine::zero_grad() {
  session().run(
      [](Machinery& m) { m.steps.zero_grad(trainable_tensors(m.layout.model()), Reset::Drop); });
}

void Engine::zero_grad(std::span<const TensorId> tensors, Reset reset) {
  session().run([&](Machinery& m) { m.steps.zero_grad(tensors, reset); });
}

void Engine::read(TensorId tensor, Field field, DType dtype, std::span<std::byte> out,
                  std::uint64_t first) {
  once_loaded(session(), [&](Machinery& m) {
    forcing(m, [&] { m.state.read(tensor, field, dtype, out, first); });
  });
}

void Engine::write(TensorId tensor, std::span<const std::byte> values) {
  once_loaded(session(), [&](Machinery& m) { forcing(m, [&] { m.state.write(tensor, values); }); });
}

std::uint64_t Engine::step_count(TensorId tensor) const {
  return session().run(
      [&](Machinery& m) { return m.context.updates.step_count(m.layout.position(tensor)); });
}

void Engine::save(const std::filesystem::path& directory, const Extras& extras,
                  const Progress& progress) {
  outside_steps(session(), [&](Machinery& m) { save_state(m, directory, extras, progress); });
}

Extras Engine::load(const std::filesystem::path& directory, const Progress& progress) {
  Extras extras;
  outside_steps(session(), [&](Machinery& m) { extras = load_state(m, directory, progress); });
  return extras;
}

void Engine::export_weights(const std::filesystem::path& directory, std::optional<DType> dtype) {
  detail::export_weights(*this, model_of(session()), directory, dtype);
}

void Engine::broadcast(std::span<std::byte> bytes) {
  session().run([&](Machinery& m) {
    m.context.agreement.meet(fmt::format("a broadcast of {} bytes", bytes.size()));
    if (m.control != nullptr) m.control->broadcast(bytes, 0);
  });
}

double Engine::mean(double value) {
  return session().run([&](Machinery& m) {
    double sum = 0;
    const std::string mine(reinterpret_cast<const char*>(&value), sizeof value);
    for (const std::string& theirs : m.context.agreement.meet("a mean", mine)) {
      std::memcpy(&value, theirs.data(), sizeof value);
      sum += value;
    }
    return sum / m.layout.ranks();
  });
}

void Engine::synchronize() {
  session().run([](Machinery& m) {
    forcing(m, [&] {
      m.context.updates.run_all();
      m.executor.drain();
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
  return session().run([&](Machinery& m) {
    return make_report(m.journal.window(), m.layout, m.context.map, plan(), assumed);
  });
}

void Engine::start_trace() {
  session().run([](Machinery& m) { m.executor.start_trace(); });
}

void Engine::stop_trace(const std::filesystem::path& path) {
  std::optional<std::vector<detail::Span>> spans;
  ModelSpec model;
  // The timeline of a job that has failed is worth having too.
  session().run_if_open([&](Machinery& m) {
    spans = m.executor.stop_trace();
    model = m.layout.model();
  });
  if (!spans) throw UsageError("No trace is running. Start one, and stop it before close.");
  write_trace(path, *spans, model, rank());
}

std::span<std::byte> Engine::device_memory() const {
  return session().run([](Machinery& m) {
    return m.executor.memory({Tier::Device, 0, m.context.map.total_bytes[Tier::Device]});
  });
}

}  // namespace overspill
