#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/element.h"
#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

using offload::CopyKind;

void encode(std::span<const float> values, DType dtype, std::byte* out) {
  kernels::with_type(dtype, [&]<typename T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i)
      kernels::narrow(values[i], reinterpret_cast<T*>(out)[i]);
  });
}

std::vector<float> decode(const std::byte* bytes, const DeviceTensor& tensor) {
  std::vector<float> values(tensor.elements);
  kernels::with_type(tensor.dtype, [&]<typename T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = kernels::widen(reinterpret_cast<const T*>(bytes)[i]);
  });
  return values;
}

std::size_t largest_tensor_bytes(const ModelSpec& model) {
  std::size_t elements = 0;
  for (const UnitSpec& unit : model) {
    for (const TensorSpec& tensor : unit.tensors) elements = std::max(elements, tensor.elements());
  }
  return elements * sizeof(float);
}

/// Holds up the trainer's own work, so that an engine that does not wait for it shows.
std::chrono::microseconds trainer_delay() {
  const char* text = std::getenv("OVERSPILL_TEST_TRAINER_DELAY_US");
  return std::chrono::microseconds(text == nullptr ? 0 : std::strtol(text, nullptr, 10));
}

/// Queues all of its compute on a stream, and never waits for it.
class Trainer {
 public:
  Trainer(const Job& job, const World& world, const std::shared_ptr<offload::Device>& device)
      : job_(job),
        device_(device),
        buffer_(*device, largest_tensor_bytes(job.model)),
        engine_(backends_for(job, device).open(job.model, config_for(job), world)),
        own_stream_(*device),
        stream_(job.on_own_thread ? Stream{} : own_stream_.get()) {
    if (!job.load_from.empty()) {
      engine_.load(job.load_from);
      return;
    }
    engine_.load_weights([&](TensorId id, std::uint64_t first, std::span<std::byte> out) {
      const DType dtype = job.model[id.unit].tensors[id.index].dtype;
      std::vector<float> values(out.size() / size_of(dtype));
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = initial_weight(id, first + i);
      encode(values, dtype, out.data());
    });
  }

  Outcome run() {
    Outcome outcome{.plan = engine_.plan()};
    for (int step = job_.first_step; step < job_.steps; ++step) {
      outcome.norms.push_back(take_step(step));
      outcome.stats.push_back(engine_.stats());
    }
    if (!job_.save_to.empty()) engine_.save(job_.save_to);
    for (std::size_t unit = 0; unit < job_.model.size(); ++unit) {
      for (std::size_t index = 0; index < job_.model[unit].tensors.size(); ++index) {
        append({unit, index}, Field::Weight, outcome.weights);
        append({unit, index}, Field::ExpAvg, outcome.exp_avg);
        append({unit, index}, Field::ExpAvgSq, outcome.exp_avg_sq);
        outcome.step_counts.push_back(engine_.step_count({unit, index}));
      }
    }
    engine_.close();
    outcome.stats.push_back(engine_.stats());
    return outcome;
  }

 private:
  static Config config_for(const Job& job) {
    Config config = job.config;
    config.device = job.kind == Kind::Gpu ? DeviceKind::Cuda : DeviceKind::Cpu;
    config.timeout = std::min(config.timeout, 120.0);
    return config;
  }

  static detail::Backends backends_for(const Job& job,
                                       const std::shared_ptr<offload::Device>& device) {
    detail::Backends backends = job.backends;
    if (job.kind != Kind::Gpu) backends.device = job.wrap_device ? job.wrap_device(device) : device;
    return backends;
  }

  struct Turn {
    std::size_t unit;
    Sample sample;
  };

  /// All micro-batches take the first unit of their paths, then all take the second, and so on.
  std::vector<Turn> turns_of(const std::vector<Sample>& group, bool backward) const {
    std::vector<Turn> turns;
    for (std::size_t place = 0, before = 1; std::exchange(before, turns.size()) != turns.size();
         ++place) {
      for (const Sample sample : group) {
        const std::vector<std::size_t> path = job_.path_of(sample);
        if (place >= path.size()) continue;
        turns.push_back({path[backward ? path.size() - 1 - place : place], sample});
      }
    }
    return turns;
  }

  double take_step(int step) {
    const std::vector<Group> groups = job_.groups(step);
    for (int micro = 0; micro < job_.micro_batches;) {
      std::vector<Sample> group;
      while (std::ssize(group) < engine_.plan().lockstep && micro < job_.micro_batches) {
        group.push_back({step, micro++, engine_.rank()});
      }
      if (job_.before_forward) job_.before_forward(engine_, group.front());
      run_in_stream(*device_, stream_, [this] { signals_.assign(job_.micro_batches, 0); });
      for (const auto& [unit, sample] : turns_of(group, false)) run_forward(unit, sample);
      engine_.end_forward(stream_);
      if (job_.before_backward) job_.before_backward(engine_, group.front());
      if (job_.in_backward && micro == job_.micro_batches) engine_.begin_step(groups);
      const std::vector<Turn> turns = turns_of(group, true);
      for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
        const bool last =
            std::ranges::find(turn + 1, turns.end(), turn->unit, &Turn::unit) == turns.end();
        run_backward(turn->unit, turn->sample, last ? Submission::Last : Submission::Hold);
      }
      // Before the pass has been ended, while other ranks may still be in theirs.
      if (job_.with_gradients) job_.with_gradients(engine_, stream_);
      engine_.end_backward(stream_);
    }
    if (job_.in_backward) return engine_.finish_step(stream_).grad_norm;
    const double unclipped = job_.max_norm > 0 ? engine_.clip_grad_norm(job_.max_norm, stream_) : 0;
    if (job_.with_gradients) job_.with_gradients(engine_, stream_);
    const double applied = engine_.step(groups, stream_).grad_norm;
    return job_.max_norm > 0 ? unclipped : applied;
  }

  void copy(CopyKind kind, const DeviceTensor& tensor) {
    const bool up = kind == CopyKind::Up;
    if (delay_.count() > 0) device_->pause(stream_, delay_);
    device_->copy(stream_, kind, up ? tensor.data : buffer_.data(),
                  up ? buffer_.data() : tensor.data, tensor.elements * size_of(tensor.dtype));
  }

  void run_forward(std::size_t unit, Sample sample) {
    const Weights weights = engine_.fetch(unit, stream_);
    for (const DeviceTensor& tensor : weights.tensors()) {
      copy(CopyKind::Down, tensor);
      run_in_stream(*device_, stream_, [=, this] {
        float& signal = signals_[sample.micro_batch];
        signal = forward(signal, decode(buffer_.data(), tensor), sample);
      });
    }
  }

  void run_backward(std::size_t unit, Sample sample, Submission submission) {
    const Weights weights = engine_.fetch(unit, stream_);
    Gradients gradients = engine_.gradients(unit, stream_);
    for (std::size_t index = 0; index < weights.tensors().size(); ++index) {
      const TensorId id{unit, index};
      if (!job_.model[unit].tensors[index].trainable || (job_.unused && job_.unused(sample, id)))
        continue;
      const DeviceTensor weight = weights.tensors()[index];
      const DeviceTensor gradient = gradients.tensors()[index];
      kernels::with_type(gradient.dtype, [&]<typename T>(T) { gradients.get<T>(index); });
      copy(CopyKind::Down, weight);
      run_in_stream(*device_, stream_, [=, this] {
        encode(backward(signals_[sample.micro_batch], decode(buffer_.data(), weight), sample, id,
                        job_),
               gradient.dtype, buffer_.data());
      });
      copy(CopyKind::Up, gradient);
    }
    engine_.submit(std::move(gradients), submission);
  }

  void append(TensorId id, Field field, std::vector<float>& values) {
    const std::size_t start = values.size();
    values.resize(start + job_.model[id.unit].tensors[id.index].elements());
    engine_.read(id, field, DType::Float32,
                 std::as_writable_bytes(std::span(values).subspan(start)));
  }

  const Job& job_;
  const std::chrono::microseconds delay_ = trainer_delay();
  std::shared_ptr<offload::Device> device_;
  Pinned buffer_;
  std::vector<float> signals_;  // By micro-batch.
  Engine engine_;
  offload::OwnedStream own_stream_;
  Stream stream_;
};

}  // namespace

Outcome train(const Job& job, const World& world) {
  return Trainer(job, world, open_device(job.kind, world.local_rank, job.seed)).run();
}

Outcome train(Job job) {
  const Scratch scratch;
  job.config.nvme_dirs = {scratch.path() / "a", scratch.path() / "b"};
  std::vector<Outcome> outcomes(job.ranks);
  on_ranks(job.ranks, [&](const World& world) { outcomes[world.rank] = train(job, world); });
  if (outcomes[0].weights.empty()) throw Error("The job failed.");
  for (const Outcome& other : outcomes) EXPECT_TRUE(same_bits(other, outcomes[0]));
  return outcomes[0];
}

}  // namespace overspill::test
