#include <algorithm>
#include <cmath>

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

struct Tensor {
  TensorId id;
  TensorSpec spec;
  std::vector<double> weight, exp_avg, exp_avg_sq, gradient;
  std::uint64_t steps = 0;
  bool used = false;

  float rounded(double value) const {
    const auto single = static_cast<float>(value);
    return spec.dtype == DType::Float32 ? single : static_cast<float>(BFloat16::from(single));
  }

  std::vector<float> visible() const {
    std::vector<float> values(weight.size());
    std::transform(weight.begin(), weight.end(), values.begin(),
                   [&](double w) { return rounded(w); });
    return values;
  }

  void update(const Group& group, double scale) {
    const auto t = static_cast<double>(++steps);
    const double step_size = group.lr / (1 - std::pow(group.beta1, t));
    const double correction = 1 - std::pow(group.beta2, t);
    for (std::size_t i = 0; i < weight.size(); ++i) {
      const double g = gradient[i] * scale;
      exp_avg[i] = group.beta1 * exp_avg[i] + (1 - group.beta1) * g;
      exp_avg_sq[i] = group.beta2 * exp_avg_sq[i] + (1 - group.beta2) * g * g;
      weight[i] *= 1 - group.lr * group.weight_decay;
      weight[i] -= step_size * exp_avg[i] / (std::sqrt(exp_avg_sq[i] / correction) + group.eps);
    }
  }
};

using Units = std::vector<std::vector<Tensor>>;

void add_gradients(Units& units, const Job& job, Sample sample) {
  float signal = 0;
  for (const std::size_t unit : job.path_of(sample)) {
    for (const Tensor& tensor : units[unit]) signal = forward(signal, tensor.visible(), sample);
  }
  for (const std::size_t unit : job.path_of(sample)) {
    for (Tensor& tensor : units[unit]) {
      if (!tensor.spec.trainable || (job.unused && job.unused(sample, tensor.id))) continue;
      tensor.used = true;
      const std::vector<float> more = backward(signal, tensor.visible(), sample, tensor.id, job);
      for (std::size_t i = 0; i < more.size(); ++i) {
        tensor.gradient[i] += static_cast<double>(tensor.rounded(more[i])) / job.ranks;
      }
    }
  }
}

void note_gradients(const Units& units, const Job& job, double scale, Outcome& outcome) {
  if (!job.with_gradients) return;
  for (const auto& unit : units) {
    for (const Tensor& tensor : unit) {
      for (const double g : tensor.gradient) outcome.gradients.push_back(g * scale);
    }
  }
}

double take_step(Units& units, const Job& job, int step, Outcome& outcome) {
  double squares = 0;
  for (const auto& unit : units) {
    for (const Tensor& tensor : unit) {
      for (const double g : tensor.gradient) squares += g * g;
    }
  }
  const double norm = std::sqrt(squares);
  const double scale = job.max_norm > 0 ? std::min(1.0, job.max_norm / (norm + 1e-6)) : 1;
  note_gradients(units, job, scale, outcome);
  for (const Group& group : job.groups(step)) {
    for (const TensorId id : group.tensors) {
      Tensor& tensor = units[id.unit][id.index];
      if (tensor.used && std::isfinite(norm)) tensor.update(group, scale);
      tensor.used = false;
      tensor.gradient.assign(tensor.gradient.size(), 0);
    }
  }
  return norm;
}

}  // namespace

Outcome reference(const Job& job) {
  Units units(job.model.size());
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    for (const TensorSpec& spec : job.model[unit].tensors) {
      const std::vector<double> zeros(spec.elements());
      Tensor tensor{{unit, units[unit].size()}, spec, zeros, zeros, zeros, zeros};
      for (std::size_t i = 0; i < zeros.size(); ++i)
        tensor.weight[i] = initial_weight(tensor.id, i);
      units[unit].push_back(tensor);
    }
  }
  Outcome outcome;
  for (int step = 0; step < job.steps; ++step) {
    for (int i = 0; i < job.micro_batches * job.ranks; ++i) {
      add_gradients(units, job, {step, i / job.ranks, i % job.ranks});
      if ((i + 1) % job.ranks == 0) note_gradients(units, job, 1, outcome);
    }
    outcome.norms.push_back(take_step(units, job, step, outcome));
  }
  const auto append = [](std::vector<float>& to, const std::vector<double>& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  for (const auto& unit : units) {
    for (const Tensor& tensor : unit) {
      append(outcome.weights, tensor.weight);
      append(outcome.exp_avg, tensor.exp_avg);
      append(outcome.exp_avg_sq, tensor.exp_avg_sq);
      outcome.step_counts.push_back(tensor.steps);
    }
  }
  return outcome;
}

}  // namespace overspill::test
