#include "bench/paced.h"

#include <algorithm>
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
constexpr double kDeviceBandwidth = 500e9;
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

class PacedDevice final : public offload::Device {
 public:
  PacedDevice(double link, double duplex) : link_(link), duplex_(duplex) {}

  void copy(Stream stream, offload::CopyKind kind, void* to, const void* from,
            std::size_t bytes) override {
    launch(stream, "copy", [=, this](void*) {
      const auto size = static_cast<double>(bytes);
      if (kind == offload::CopyKind::WithinDevice) {
        take_time(size / kDeviceBandwidth);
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
  Pace both_ways_;
  std::shared_ptr<offload::Device> cpu_ = offload::make_cpu_device();
};

class PacedKernels final : public kernels::Kernels {
 public:
  void adamw(const kernels::AdamArrays& arrays, std::span<const kernels::AdamSegment> segments,
             void*) override {
    const double bytes = arrays.pass == kernels::AdamPass::Whole ? 26 : 18;
    for (const kernels::AdamSegment& segment : segments) {
      take_time(bytes * static_cast<double>(segment.count) / kDeviceBandwidth);
      kernels::simd::adamw(arrays, segment.part(0, std::min(segment.count, kSample)));
    }
  }

  void accumulate(std::span<const kernels::Accumulation> pieces, void*) override {
    for (kernels::Accumulation piece : pieces) {
      take_time(6 * static_cast<double>(piece.count) / kDeviceBandwidth);
      piece.count = std::min(piece.count, kSample);
      kernels::simd::accumulate(piece);
    }
  }

  void sum_squares(const void* values, DType dtype, std::size_t count, double* sums,
                   void*) override {
    take_time(2 * static_cast<double>(count) / kDeviceBandwidth);
    sums[0] = kernels::simd::sum_squares(values, dtype, std::min(count, kSample));
  }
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
  host.device_bandwidth = kDeviceBandwidth;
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
      device_(std::make_shared<PacedDevice>(job_.link, job_.duplex)),
      engine_(detail::Backends{.device = device_,
                               .device_kernels = std::make_shared<PacedKernels>(),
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
  device_->launch(stream_.get(), "compute", [=](void*) {
    take_time(flops / kFlopsPerSecond);
    if (gradient != nullptr) std::fill_n(gradient, kSample, BFloat16::from(0.25F));
  });
  if (job_.synchronises) device_->record(stream_.get())->synchronize();
}

void PacedTrainer::step() {
  const Stream stream = stream_.get();
  const std::vector<UnitCall> calls = workload_of(job_).calls;
  const std::array groups{
      Group{.tensors = trainable_tensors(model_), .lr = kLearningRate, .weight_decay = 0}};
  for (int micro = 1; micro <= job_.accumulate; ++micro) {
    std::vector<std::optional<Stash>> stashes;
    for (const UnitCall& call : calls) {
      stashes.push_back(engine_.put_away(activations_, stream));
      const Weights weights = engine_.fetch(call.unit, stream);
      compute(call.forward_flops);
    }
    if (!job_.clips && micro == job_.accumulate) engine_.begin_step(groups);
    for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
      if (const auto& stash = stashes.back()) engine_.get_back(*stash, activations_, stream);
      stashes.pop_back();
      Weights weights = engine_.fetch(call->unit, stream);
      Gradients gradients = engine_.gradients(call->unit, stream);
      compute(call->backward_flops, gradients.get<BFloat16>(0).data());
      weights.release();
      engine_.submit(std::move(gradients), Submission::Last);
    }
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
