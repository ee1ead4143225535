#include "bench/paced.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numeric>
#include <thread>

#include "kernels/host/simd.h"
#include "offload/cpu/cpu_device.h"
#include "src/engine/backends.h"
#include "src/probe/loads.h"

namespace overspill::bench {
namespace {

constexpr std::size_t kSample = 1024;  // Elements.
constexpr double kFlopsPerSecond = 1e12;
constexpr double kLearningRate = 1e-3;

using Clock = std::chrono::steady_clock;

/// Something that serves one piece of work at a time. Back-to-back pieces make up for waking late.
class Pace {
 public:
  /// When a piece that arrives now is done.
  Clock::time_point take(double seconds) {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (now - std::max(woke_, due_) > std::chrono::microseconds(200)) due_ = now;
    return due_ +=
           std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  /// Returns when the last piece is done, which is now no earlier than `time`.
  Clock::time_point put_off_until(Clock::time_point time) {
    const std::lock_guard lock(mutex_);
    return due_ = std::max(due_, time);
  }

  void note_waking() {
    const std::lock_guard lock(mutex_);
    woke_ = Clock::now();
  }

 private:
  std::mutex mutex_;
  Clock::time_point due_;
  Clock::time_point woke_;
};

/// Holds up this thread, which is a stream, and for longer if it has to wait for a `shared` pace.
void take_time(double seconds, Pace* shared = nullptr, double shared_seconds = 0) {
  thread_local Pace own;
  Clock::time_point due = own.take(seconds);
  if (shared != nullptr) due = own.put_off_until(shared->take(shared_seconds));
  std::this_thread::sleep_until(due);
  own.note_waking();
  if (shared != nullptr) shared->note_waking();
}

}  // namespace

/// The device's own memory. As on a GPU, the engine's kernels take their time from the trainer's.
class PacedMemory {
 public:
  explicit PacedMemory(double bandwidth) : bandwidth_(bandwidth) {}

  void move(double bytes) {
    owed_ += bytes / bandwidth_;
    take_time(bytes / bandwidth_);
  }

  void compute(double seconds) {
    owed_ = 0;
    take_time(seconds);
    for (double more = 0; (more = owed_.exchange(0)) > 0;) take_time(more);
  }

 private:
  double bandwidth_;
  std::atomic<double> owed_ = 0;
};

namespace {

class PacedDevice final : public offload::Device {
 public:
  PacedDevice(double link, double duplex, std::shared_ptr<PacedMemory> memory)
      : link_(link), duplex_(duplex), memory_(std::move(memory)) {}

  void copy(Stream stream, offload::CopyKind kind, void* to, const void* from,
            std::size_t bytes) override {
    launch(stream, "copy", [=, this](void*) {
      const auto size = static_cast<double>(bytes);
      if (kind == offload::CopyKind::WithinDevice) {
        memory_->move(2 * size);
      } else if (duplex_ == 0) {
        take_time(size / link_);
      } else {
        take_time(size / link_, &both_ways_, size / duplex_);
      }
      std::memcpy(to, from, std::min(bytes, kSample * sizeof(float)));
    });
  }

  offload::DeviceInfo info() override { return cpu_->info(); }
  std::span<std::byte> allocate(std::size_t bytes) override { return cpu_->allocate(bytes); }
  void deallocate(std::span<std::byte> memory) noexcept override { cpu_->deallocate(memory); }
  void pin(std::span<std::byte>, const Progress&) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override { return cpu_->create_stream(); }
  void destroy_stream(Stream stream) noexcept override { cpu_->destroy_stream(stream); }
  bool is_immediate(Stream stream) const override { return cpu_->is_immediate(stream); }
  offload::EventPtr record(Stream stream) override { return cpu_->record(stream); }
  void wait(Stream stream, const offload::EventPtr& event) override { cpu_->wait(stream, event); }
  void launch(Stream stream, const char* label, std::function<void(void*)> work) override {
    cpu_->launch(stream, label, std::move(work));
  }
  void pause(Stream stream, std::chrono::microseconds time) override { cpu_->pause(stream, time); }

 private:
  double link_;
  double duplex_;
  std::shared_ptr<PacedMemory> memory_;
  Pace both_ways_;
  std::shared_ptr<offload::Device> cpu_ = offload::make_cpu_device();
};

class PacedKernels final : public kernels::Kernels {
 public:
  explicit PacedKernels(std::shared_ptr<PacedMemory> memory) : memory_(std::move(memory)) {}

  void adamw(const kernels::AdamArrays& arrays, std::span<const kernels::AdamSegment> segments,
             void*) override {
    const double bytes = arrays.pass == kernels::AdamPass::Whole ? 26 : 18;
    for (const kernels::AdamSegment& segment : segments) {
      memory_->move(bytes * static_cast<double>(segment.count));
      kernels::simd::adamw(arrays, segment.part(0, std::min(segment.count, kSample)));
    }
  }

  void accumulate(std::span<const kernels::Accumulation> pieces, void*) override {
    for (kernels::Accumulation piece : pieces) {
      memory_->move(6 * static_cast<double>(piece.count));
      piece.count = std::min(piece.count, kSample);
      kernels::simd::accumulate(piece);
    }
  }

  void sum_squares(const void* values, DType dtype, std::size_t count, double* sums,
                   void*) override {
    memory_->move(2 * static_cast<double>(count));
    sums[0] = kernels::simd::sum_squares(values, dtype, std::min(count, kSample));
  }

 private:
  std::shared_ptr<PacedMemory> memory_;
};

ModelSpec paced_model(const std::vector<std::uint64_t>& units) {
  ModelSpec model;
  for (const std::uint64_t count : units) {
    const std::string name = "unit " + std::to_string(model.size());
    model.push_back({name, {{name, {count}, DType::BFloat16}}});
  }
  return model;
}

Workload workload_of(const PacedJob& job) {
  const double total = std::accumulate(job.units.begin(), job.units.end(), 0.0);
  Workload workload{{}, job.accumulate, job.clips};
  for (const std::uint64_t count : job.units) {
    const double flops = job.forward_seconds * kFlopsPerSecond * static_cast<double>(count) / total;
    workload.calls.push_back(
        {workload.calls.size(), flops, job.backward * flops, true, job.kept_bytes});
  }
  return workload;
}

/// Adds the paced device to a host.
Machine machine_of(const PacedJob& job, Machine host) {
  host.gpus = 1;
  host.device_memory = job.config.device_memory.value();
  host.device_tflops = kFlopsPerSecond / 1e12;
  host.device_bandwidth = job.device_bandwidth;
  host.pcie_bandwidth = job.link;
  host.pcie_duplex_bandwidth = job.duplex;
  return host;
}

PacedJob with_hints(PacedJob job) {
  job.config.workload = workload_of(job);
  job.config.activation_memory = 0;
  return job;
}

}  // namespace

PacedTrainer::PacedTrainer(PacedJob job)
    : job_(with_hints(std::move(job))),
      model_(paced_model(job_.units)),
      memory_(std::make_shared<PacedMemory>(job_.device_bandwidth)),
      device_(std::make_shared<PacedDevice>(job_.link, job_.duplex, memory_)),
      engine_(detail::Backends{.device = device_,
                               .device_kernels = std::make_shared<PacedKernels>(memory_),
                               .threads = job_.threads,
                               .machine = machine_of(job_, job_.assumed)}
                  .open(model_, job_.config)),
      activations_(job_.kept_bytes),
      stream_(*device_) {
  engine_.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
    std::fill(out.begin(), out.end(), std::byte{0});
  });
}

void PacedTrainer::compute(double flops, BFloat16* gradient) {
  device_->launch(stream_.get(), "compute", [=, memory = memory_](void*) {
    memory->compute(flops / kFlopsPerSecond);
    if (gradient != nullptr) std::fill_n(gradient, kSample, BFloat16::from(0.25F));
  });
  if (job_.synchronises) device_->record(stream_.get())->synchronize();
}

/// Each micro-batch takes the last unit's backward right after its forward, as in Python.
void PacedTrainer::run_group(std::size_t size, std::span<const Group> step_inside) {
  const Stream stream = stream_.get();
  const std::vector<UnitCall> calls = workload_of(job_).calls;
  std::vector<std::optional<Stash>> stashes(calls.size() * size);
  const auto forward = [&](std::size_t unit, std::size_t member) {
    stashes[unit * size + member] = engine_.put_away(activations_, stream, {unit, member});
    const Weights weights = engine_.fetch(unit, stream);
    compute(calls[unit].forward_flops);
  };
  const auto backward = [&](std::size_t unit, std::size_t member) {
    if (const auto stash = std::exchange(stashes[unit * size + member], std::nullopt)) {
      engine_.get_back(*stash, activations_, stream);
    }
    Weights weights = engine_.fetch(unit, stream);
    Gradients gradients = engine_.gradients(unit, stream);
    compute(calls[unit].backward_flops, gradients.get<BFloat16>(0).data());
    weights.release();
    engine_.submit(std::move(gradients), member + 1 < size ? Submission::Hold : Submission::Last);
  };
  const std::size_t head = calls.size() - 1;
  for (std::size_t unit = 0; unit < head; ++unit) {
    for (std::size_t member = 0; member < size; ++member) forward(unit, member);
  }
  for (std::size_t member = 0; member < size; ++member) {
    forward(head, member);
    if (member + 1 == size && !step_inside.empty()) engine_.begin_step(step_inside);
    backward(head, member);
  }
  for (std::size_t unit = head; unit-- > 0;) {
    for (std::size_t member = 0; member < size; ++member) backward(unit, member);
  }
}

void PacedTrainer::step() {
  const Stream stream = stream_.get();
  const std::array groups{
      Group{.tensors = trainable_tensors(model_), .lr = kLearningRate, .weight_decay = 0}};
  for (int left = job_.accumulate; left > 0;) {
    const int size = std::min(left, engine_.plan().lockstep);
    left -= size;
    run_group(size, std::span(groups).first(left == 0 && !job_.clips ? 1 : 0));
  }
  if (job_.clips) engine_.clip_grad_norm(1, stream);
  job_.clips ? engine_.step(groups, stream) : engine_.finish_step(stream);
}

double PacedTrainer::steady_step_seconds(int steps) {
  step();
  return detail::seconds_of([&] {
           for (int i = 0; i < steps; ++i) step();
         }) /
         steps;
}

Forecast PacedTrainer::predict(Machine host) const {
  if (job_.config.nvme_dirs.empty()) host.nvme_capacity = 0;
  return forecast(model_, job_.config, machine_of(job_, host), 1, workload_of(job_),
                  machine_of(job_, job_.assumed));
}

void PacedTrainer::verify() {
  const double expected = -kLearningRate * static_cast<double>(engine_.stats().steps);
  for (std::size_t unit = 0; unit < model_.size(); ++unit) {
    float weight = 0;
    engine_.read({unit, 0}, Field::Weight, DType::Float32,
                 std::as_writable_bytes(std::span(&weight, 1)));
    if (!(std::abs(weight - expected) <= -0.01 * expected)) {
      throw Error("A weight is " + std::to_string(weight) + ", not " + std::to_string(expected));
    }
  }
}

}  // namespace overspill::bench
