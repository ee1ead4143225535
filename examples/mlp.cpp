// Trains a stack of residual MLP blocks. `mlp` computes with BLAS on the CPU, and `mlp_cuda` with
// cuBLAS on a stream of its own. Arguments are settings:
//
//   mlp weights=nvme optimizer=nvme nvme_dirs=/mnt/nvme0
//   mpirun -n 2 mlp_cuda stage=3 lockstep=2

#include <overspill/overspill.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#ifdef MLP_CUDA
#include "cuda_backend.h"
#else
#include "cpu_backend.h"
#endif

namespace {

using mlp::Backend;
using mlp::Matrix;

constexpr int kBlocks = 8;
constexpr int kWidth = 96;
constexpr int kBatch = 16;
constexpr int kMicroBatches = 4;
constexpr int kSteps = 60;
constexpr std::size_t kValues = std::size_t{kBatch} * kWidth;
constexpr std::size_t kValuesInStep = kValues * kMicroBatches;

/// `x += relu(x * up) * down`. It only queues work, so a lease may end while that still runs.
class Block {
 public:
  void forward(Backend& backend, const overspill::Weights& weights, Matrix& x) {
    backend.add(1, x, 0, input_);
    backend.multiply({x, kBatch, kWidth}, {weights.get<float>(0), kWidth, kWidth}, 0, hidden_);
    backend.keep_where_positive(hidden_, hidden_);
    backend.multiply({hidden_, kBatch, kWidth}, {weights.get<float>(1), kWidth, kWidth}, 1, x);
  }

  void backward(Backend& backend, const overspill::Weights& weights,
                overspill::Gradients& gradients, Matrix& dx) {
    const mlp::Factor up{weights.get<float>(0), kWidth, kWidth};
    const mlp::Factor down{weights.get<float>(1), kWidth, kWidth};
    const auto batch = [](const Matrix& values) { return mlp::Factor{values, kBatch, kWidth}; };
    backend.multiply(batch(hidden_).transposed(), batch(dx), 0, gradients.get<float>(1));
    backend.multiply(batch(dx), down.transposed(), 0, d_hidden_);
    backend.keep_where_positive(hidden_, d_hidden_);
    backend.multiply(batch(input_).transposed(), batch(d_hidden_), 0, gradients.get<float>(0));
    backend.multiply(batch(d_hidden_), up.transposed(), 1, dx);
  }

 private:
  Matrix input_ = Matrix(kValues);
  Matrix hidden_ = Matrix(kValues);
  Matrix d_hidden_ = Matrix(kValues);
};

struct MicroBatch {
  /// The task is to take absolute values.
  void draw(Backend& backend, std::mt19937& random) {
    std::vector<float> values(kValues);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    backend.upload(values, x);
    for (float& value : values) value = std::abs(value);
    backend.upload(values, error);
  }

  std::vector<Block> blocks = std::vector<Block>(kBlocks);
  Matrix x = Matrix(kValues);
  Matrix error = Matrix(kValues);
};

/// Forward and backward of a group of micro-batches, with one fetch of each unit in each pass.
void run_in_lockstep(overspill::Engine& engine, Backend& backend, std::span<MicroBatch> group) {
  const overspill::Stream stream = backend.stream();
  for (std::size_t unit = 0; unit < kBlocks; ++unit) {
    const overspill::Weights weights = engine.fetch(unit, stream);
    for (MicroBatch& batch : group) batch.blocks[unit].forward(backend, weights, batch.x);
  }
  for (MicroBatch& batch : group) {
    backend.add(1, batch.x, -1, batch.error);
    backend.add(2.0F / kValuesInStep, batch.error, 0, batch.x);  // The mean square's gradient.
  }
  for (std::size_t unit = kBlocks; unit-- > 0;) {
    const overspill::Weights weights = engine.fetch(unit, stream);
    for (MicroBatch& batch : group) {
      overspill::Gradients gradients = engine.gradients(unit, stream);
      batch.blocks[unit].backward(backend, weights, gradients, batch.x);
      engine.submit(std::move(gradients), overspill::Submission::Hold);
    }
    engine.submit_held();  // Only the group's sum is reduced, and leaves the device.
  }
}

/// A rank asks only for its shard, so each value depends on nothing but its place.
void initialise(overspill::TensorId id, std::uint64_t first, std::span<std::byte> out) {
  std::mt19937 random(id.unit * 2 + id.index);
  random.discard(first);
  for (float& weight :
       std::span(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float))) {
    weight = (static_cast<float>(random() % 2001) - 1000) / 20000;
  }
}

void train(const overspill::Config& config) {
  overspill::ModelSpec model;
  for (int block = 0; block < kBlocks; ++block) {
    const std::string name = "blocks." + std::to_string(block);
    model.push_back({name, {{name + ".up", {kWidth, kWidth}}, {name + ".down", {kWidth, kWidth}}}});
  }
  overspill::Engine engine(model, config, overspill::World::from_environment());
  engine.load_weights(initialise);
  const std::array groups{
      overspill::Group{.tensors = overspill::trainable_tensors(model), .lr = 3e-3}};

  Backend backend(engine.plan().device, kValues);
  const overspill::Stream stream = backend.stream();
  std::vector<MicroBatch> batches(kMicroBatches);
  std::mt19937 random(engine.rank());
  for (int step = 1; step <= kSteps; ++step) {
    for (MicroBatch& batch : batches) batch.draw(backend, random);
    for (std::span rest(batches); !rest.empty();) {
      const std::size_t count = std::min<std::size_t>(engine.plan().lockstep, rest.size());
      run_in_lockstep(engine, backend, rest.first(count));
      rest = rest.subspan(count);
    }
    const double norm = engine.clip_grad_norm(1.0, stream);
    engine.step(groups, stream);

    double loss = 0;
    for (const MicroBatch& batch : batches) {
      for (const double value : backend.download(batch.error))
        loss += value * value / kValuesInStep;
    }
    loss = engine.mean(loss);
    if (engine.rank() == 0) std::printf("step %d loss %.17g norm %.17g\n", step, loss, norm);
  }
  if (engine.rank() == 0) std::fprintf(stderr, "%s\n", engine.plan().describe().c_str());
  engine.close();
}

}  // namespace

int main(int count, char** words) {
  try {
    overspill::Config config{.device = Backend::kDevice, .lockstep = kMicroBatches};
    for (const std::string_view word : std::span(words + 1, words + count)) {
      config.set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
    }
    train(config);
  } catch (const overspill::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
