// Trains a stack of residual MLP blocks, with BLAS on the CPU. Arguments are settings:
//
//   mlp weights=nvme optimizer=nvme nvme_dirs=/mnt/nvme0
//   mpirun -n 2 mlp stage=3

#include <cblas.h>
#include <overspill/overspill.h>

#include <cmath>
#include <cstdio>
#include <random>

namespace {

constexpr int kBlocks = 8;
constexpr int kWidth = 96;
constexpr int kBatch = 64;
constexpr int kSteps = 60;

using Matrix = std::vector<float>;

/// `out = a * b + keep * out`, for a square `b`.
void multiply(const Matrix& a, std::span<const float> b, CBLAS_TRANSPOSE b_as, float keep,
              Matrix& out) {
  cblas_sgemm(CblasRowMajor, CblasNoTrans, b_as, kBatch, kWidth, kWidth, 1, a.data(), kWidth,
              b.data(), kWidth, keep, out.data(), kWidth);
}

void weight_gradient(const Matrix& input, const Matrix& gradient, std::span<float> out) {
  cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, kWidth, kWidth, kBatch, 1, input.data(),
              kWidth, gradient.data(), kWidth, 0, out.data(), kWidth);
}

/// `x += relu(x * up) * down`
class Block {
 public:
  void forward(const overspill::Weights& weights, Matrix& x) {
    input_ = hidden_ = x;
    multiply(x, weights.get<float>(0), CblasNoTrans, 0, hidden_);
    for (float& value : hidden_) value = std::max(value, 0.0F);
    multiply(hidden_, weights.get<float>(1), CblasNoTrans, 1, x);
  }

  void backward(const overspill::Weights& weights, overspill::Gradients& gradients, Matrix& dx) {
    Matrix d_hidden(dx.size());
    weight_gradient(hidden_, dx, gradients.get<float>(1));
    multiply(dx, weights.get<float>(1), CblasTrans, 0, d_hidden);
    for (std::size_t i = 0; i < dx.size(); ++i) d_hidden[i] *= hidden_[i] > 0 ? 1 : 0;
    weight_gradient(input_, d_hidden, gradients.get<float>(0));
    multiply(d_hidden, weights.get<float>(0), CblasTrans, 1, dx);
  }

 private:
  Matrix input_;
  Matrix hidden_;
};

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

  std::mt19937 random(engine.rank());
  std::vector<Block> blocks(kBlocks);
  for (int step = 1; step <= kSteps; ++step) {
    Matrix input(std::size_t{kBatch} * kWidth);
    for (float& value : input) value = std::normal_distribution<float>()(random);
    Matrix x = input;
    for (std::size_t unit = 0; unit < kBlocks; ++unit) blocks[unit].forward(engine.fetch(unit), x);

    // The task is to take absolute values. `x` becomes the gradient of the mean squared error.
    double loss = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const float error = x[i] - std::abs(input[i]);
      loss += error * error / static_cast<double>(x.size());
      x[i] = 2 * error / static_cast<float>(x.size());
    }
    for (std::size_t unit = kBlocks; unit-- > 0;) {
      const overspill::Weights weights = engine.fetch(unit);
      overspill::Gradients gradients = engine.gradients(unit);
      blocks[unit].backward(weights, gradients, x);
      engine.submit(std::move(gradients));
    }
    const double norm = engine.clip_grad_norm(1.0);
    engine.step(groups);
    loss = engine.mean(loss);
    if (engine.rank() == 0) std::printf("step %d loss %.17g norm %.17g\n", step, loss, norm);
  }
  if (engine.rank() == 0) std::fprintf(stderr, "%s\n", engine.plan().describe().c_str());
  engine.close();
}

}  // namespace

int main(int count, char** words) {
  try {
    overspill::Config config{.device = overspill::DeviceKind::Cpu};
    for (const std::string_view word : std::span(words + 1, words + count)) {
      config.set(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
    }
    train(config);
  } catch (const overspill::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
