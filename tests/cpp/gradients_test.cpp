// Reading gradients between backward and step.

#include <cmath>
#include <numeric>

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

std::vector<float> gradient_of(Engine& engine, const ModelSpec& model, TensorId id, Stream stream) {
  std::vector<float> values(model[id.unit].tensors[id.index].elements(), NAN);
  // In two parts, to read from the middle of a tensor too.
  const std::span<float> all(values);
  const std::size_t cut = values.size() / 3;
  const auto read = [&](std::span<float> part, std::size_t first) {
    engine.read(id, Field::Gradient, DType::Float32, std::as_writable_bytes(part), first, stream);
  };
  read(all.first(cut), 0);
  read(all.subspan(cut), cut);
  return values;
}

double norm_of(const auto& values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

/// Appends all gradients, and compares each with its norm.
void look(Engine& engine, const ModelSpec& model, Stream stream, Outcome& seen) {
  const std::vector<std::vector<double>> norms = engine.grad_norms(stream);
  for (std::size_t unit = 0; unit < model.size(); ++unit) {
    for (std::size_t index = 0; index < model[unit].tensors.size(); ++index) {
      const std::vector<float> values = gradient_of(engine, model, {unit, index}, stream);
      EXPECT_NEAR(norms.at(unit).at(index), norm_of(values), 1e-5 * norm_of(values));
      seen.gradients.insert(seen.gradients.end(), values.begin(), values.end());
    }
  }
}

class GradientReads : public testing::TestWithParam<Kind> {
 protected:
  /// Looks after each micro-batch and after clipping, on every rank.
  void check(Job job, double tolerance) {
    job.kind = GetParam();
    job.micro_batches = 2;
    job.steps = 2;
    job.max_norm = 0.5;
    job.unused = [](Sample sample, TensorId id) {
      return (id == TensorId{1, 3} && sample.step == 1) ||
             (id == TensorId{2, 0} && sample.rank == 0);
    };
    const Outcome unread = train(job);
    std::vector<Outcome> seen(job.ranks);
    job.with_gradients = [&](Engine& engine, Stream stream) {
      look(engine, job.model, stream, seen[engine.rank()]);
    };
    EXPECT_TRUE(same_bits(train(job), unread));
    std::vector<float> error = reference(job).gradients;
    const double size = norm_of(error);
    ASSERT_EQ(seen[0].gradients.size(), error.size());
    std::ranges::transform(error, seen[0].gradients, error.begin(), std::minus());
    EXPECT_LT(norm_of(error), tolerance * size);
    for (const Outcome& other : seen) EXPECT_TRUE(other.gradients == seen[0].gradients);
  }
};

TEST_P(GradientReads, AreRightInEveryHomeAndChangeNoBit) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const Tier home : kTiers) {
    SCOPED_TRACE(name_of(home));
    check({.config = {.gradients = home, .optimizer = home}}, 1e-5);
    Job lean{.model = toy_model(DType::BFloat16), .config = {.gradients = home}};
    lean.backends.tuning.smallest_pools = true;
    check(lean, 1e-2);
  }
}

TEST_P(GradientReads, AreRightAtEveryStageAndChangeNoBit) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 2);
  const int ranks = why_unavailable(GetParam(), 3).empty() ? 3 : 2;
  for (int stage = 0; stage <= 3; ++stage) {
    SCOPED_TRACE(stage);
    Job job{.config = {.stage = stage}, .ranks = ranks};
    if (stage >= 2) job.config.gradients = stage == 2 ? Tier::Host : Tier::Nvme;
    job.backends.amend_recipe = [](detail::Recipe& recipe) { recipe.reduces_early = true; };
    check(job, 1e-5);
  }
}

TEST_P(GradientReads, AreRightWhenRanksRunDifferentUnits) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 2);
  for (const int stage : {1, 3}) {
    Job job{.config = {.stage = stage}, .ranks = 2};
    job.path = [](Sample sample) {
      return sample.rank == 0 ? std::vector<std::size_t>{0, 1, 1, 3}
                              : std::vector<std::size_t>{0, 2};
    };
    check(job, 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(On, GradientReads, kEveryKind, kind_name);

}  // namespace
}  // namespace overspill::test
