#include "bench/paced.h"

#include <algorithm>
#include <cmath>
#include <cstring>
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

/// Holds up this thread, which is a stream. Back-to-back waits make up for waking late.
void take_time(double seconds) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point due;
  thread_local Clock::time_point woke;
  const Clock::time_point now = Clock::now();
  if (now - woke > std::chrono::microseconds(200)) due = now;
  due += std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  std::this_thread::sleep_until(due);
  woke = Clock::now();
}

class PacedDevice final : public offload::Device {
 public:
  explicit PacedDevice(double link) : link_(link) {}

  void copy(Stream stream, offload::CopyKind kind, void* to, const void* from,
            std::size_t bytes) override {
    const double rate = kind == offload::CopyKind::WithinDevice ? kDeviceBandwidth : link_;
    launch(stream, "copy", [=](void*) {
      take_time(static_cast<double>(bytes) / rate);
      std::memcpy(to, from, std::min(bytes, kSample * sizeof(float)));
    });
  }

  offload::DeviceInfo info() override { return cpu_->info(); }
  std::span<std::byte> allocate(std::size_t bytes) override { return cpu_->allocate(bytes); }
  void deallocate(std::span<std::byte> memory) noexcept override { cpu_->deallocate(memory); }
  void pin(std::span<std::byte>) override {}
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
  std::shared_ptr<offload::Device> cpu_ = offload::make_cpu_device();
};

class PacedKernels final : public kernels::Kernels {
 public:
  void adamw(const kernels::AdamArrays& arrays, std::span<const kernels::AdamSegment> segments,
             void*) override {
    for (const auto& [first, count, scalars] : segments) {
      take_time(26 * static_cast<double>(count) / kDeviceBandwidth);
      kernels::simd::adamw(arrays, {first, std::min(count, kSample), scalars});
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

}  // namespace

PacedTrainer::PacedTrainer(PacedJob job)
    : job_(std::move(job)),
      model_(paced_model(job_.units)),
      device_(std::make_shared<PacedDevice>(job_.link)),
      engine_(
          detail::Backends{.device = device_, .device_kernels = std::make_shared<PacedKernels>()}
              .open(model_, job_.config)),
      stream_(*device_) {
  engine_.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
    std::fill(out.begin(), out.end(), std::byte{0});
  });
}

Workload PacedTrainer::workload() const {
  const double total = std::accumulate(job_.units.begin(), job_.units.end(), 0.0);
  Workload workload{{}, job_.accumulate, job_.clips};
  for (const std::uint64_t count : job_.units) {
    const double flops =
        job_.forward_seconds * kFlopsPerSecond * static_cast<double>(count) / total;
    workload.calls.push_back({workload.calls.size(), flops, 2 * flops});
  }
  return workload;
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
  const std::vector<UnitCall> calls = workload().calls;
  const std::array groups{
      Group{.tensors = trainable_tensors(model_), .lr = kLearningRate, .weight_decay = 0}};
  for (int micro = 1; micro <= job_.accumulate; ++micro) {
    for (const UnitCall& call : calls) {
      const Weights weights = engine_.fetch(call.unit, stream);
      compute(call.forward_flops);
    }
    if (!job_.clips && micro == job_.accumulate) engine_.begin_step(groups);
    for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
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
  host.gpus = 1;
  host.device_memory = engine_.plan().budget_bytes[Tier::Device];
  host.device_tflops = kFlopsPerSecond / 1e12;
  host.device_bandwidth = kDeviceBandwidth;
  host.pcie_bandwidth = job_.link;
  Config config = job_.config;
  config.activation_memory = 0;
  return forecast(model_, config, host, 1, workload());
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
