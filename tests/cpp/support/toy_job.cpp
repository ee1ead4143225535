#include "tests/cpp/support/toy_job.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace overspill::test {
namespace {

float pattern(std::size_t index, Sample sample) {
  const int shift = sample.step * 5 + sample.micro_batch * 3 + sample.rank * 11;
  return (static_cast<float>((index * 7 + shift) % 17) - 6.5F) / 64;
}

template <typename T>
double relative_error(const std::vector<T>& values, const std::vector<T>& expected) {
  double error = 0;
  double size = 1e-300;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(expected[i]) && !std::isfinite(values.at(i))) continue;
    error += std::pow(static_cast<double>(values.at(i)) - expected[i], 2);
    size += std::pow(static_cast<double>(expected[i]), 2);
  }
  return std::sqrt(error / size);
}

template <typename T>
bool identical(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

}  // namespace

ModelSpec toy_model(DType dtype) {
  return {{"embedding", {{"embedding", {257, 131}, dtype}}},
          {"first",
           {{"first.matrix", {4097, 5}, dtype},
            {"first.empty", {0}, dtype},
            {"first.frozen", {513}, dtype, false},
            {"first.router", {511}, DType::Float32},
            {"first.bias", {1}, dtype}}},
          {"second", {{"second.a", {9001}, dtype}, {"second.b", {9001}, dtype}}},
          {"scale", {{"scale", {2}, dtype}}}};
}

std::vector<std::size_t> Job::path_of(Sample sample) const {
  if (path) return path(sample);
  std::vector<std::size_t> units(model.size());
  std::iota(units.begin(), units.end(), 0);
  return units;
}

std::vector<Group> Job::groups(int step) const {
  std::vector<Group> result{{{}, 0.02 / (step + 1), 0.9, 0.999, 1e-3, 0.1},
                            {{}, 0.01, 0.3, 0.95, 1e-2, 0}};
  for (const TensorId id : trainable_tensors(model)) result[id.index % 2].tensors.push_back(id);
  return result;
}

float initial_weight(TensorId id, std::uint64_t index) {
  return static_cast<float>((index * 13 + id.unit * 5 + id.index * 3) % 61) / 512 - 0.0625F;
}

float forward(float signal, std::span<const float> weights, Sample sample) {
  double sum = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) sum += weights[i] * pattern(i, sample);
  return static_cast<float>(std::sin(signal + sum * 64 / static_cast<double>(weights.size() + 64)));
}

std::vector<float> backward(float signal, std::span<const float> weights, Sample sample,
                            TensorId id, const Job& job) {
  std::vector<float> gradient(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    gradient[i] = (1.5F + signal) * pattern(i, sample) + weights[i];
  }
  if (job.infinite && job.infinite(sample, id)) gradient.back() = INFINITY;
  return gradient;
}

testing::AssertionResult same_bits(const Outcome& a, const Outcome& b) {
  if (!identical(a.weights, b.weights)) return testing::AssertionFailure() << "the weights differ";
  if (!identical(a.exp_avg, b.exp_avg) || !identical(a.exp_avg_sq, b.exp_avg_sq)) {
    return testing::AssertionFailure() << "the moments differ";
  }
  if (a.step_counts != b.step_counts) return testing::AssertionFailure() << "the counts differ";
  if (!identical(a.norms, b.norms)) return testing::AssertionFailure() << "the norms differ";
  return testing::AssertionSuccess();
}

testing::AssertionResult matches(const Outcome& outcome, const Outcome& expected,
                                 double tolerance) {
  if (outcome.step_counts != expected.step_counts) {
    return testing::AssertionFailure() << "the step counts differ";
  }
  for (const auto& [name, error] :
       {std::pair{"norms", relative_error(outcome.norms, expected.norms)},
        {"exp_avg", relative_error(outcome.exp_avg, expected.exp_avg)},
        {"exp_avg_sq", relative_error(outcome.exp_avg_sq, expected.exp_avg_sq)},
        {"weights", relative_error(outcome.weights, expected.weights)}}) {
    if (!(error <= tolerance))
      return testing::AssertionFailure() << name << " are off by " << error;
  }
  return testing::AssertionSuccess();
}

}  // namespace overspill::test
