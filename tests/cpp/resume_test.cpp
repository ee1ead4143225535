// Whole jobs that save and load.

#include "tests/cpp/support/toy_job.h"

namespace overspill::test {
namespace {

class Resume : public testing::TestWithParam<Kind> {
 protected:
  Scratch scratch_;
};

TEST_P(Resume, GivesTheBitsOfAnUninterruptedRun) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    Job job{.model = toy_model(dtype), .steps = 4, .max_norm = 1, .kind = GetParam()};
    job.config.weights = job.config.optimizer = dtype == DType::Float32 ? Tier::Device : Tier::Nvme;
    job.unused = [](Sample sample, TensorId id) { return id.unit == 2 && sample.step < 3; };
    Outcome expected = train(job);
    expected.norms.erase(expected.norms.begin(), expected.norms.begin() + 2);
    job.steps = 2;
    job.save_to = scratch_.path();
    train(job);
    job.load_from = scratch_.path();
    job.first_step = 2;
    job.steps = 4;
    EXPECT_TRUE(same_bits(train(job), expected));
  }
}

TEST_P(Resume, FromTwoRanksOnOneAndThreeAtOtherStagesPlacementsAndUnits) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  for (const int stage : {0, 3}) {
    const Job first{.model = toy_model(DType::BFloat16),
                    .config = {.stage = stage},
                    .ranks = 2,
                    .kind = GetParam(),
                    .save_to = scratch_.path()};
    Outcome expected = train(first);
    expected.norms.clear();
    for (const auto& [ranks, config] :
         {std::pair{1, Config{.weights = Tier::Nvme, .optimizer = Tier::Nvme}},
          {3, Config{.stage = 3 - stage}},
          {3, Config{.stage = 1, .optimizer = Tier::Host}}}) {
      Job job{first.model, config, ranks, 0};
      std::vector<TensorSpec>& merged = job.model[2].tensors;
      merged.push_back(job.model.back().tensors[0]);
      job.model.pop_back();
      job.kind = GetParam();
      job.load_from = scratch_.path();
      EXPECT_TRUE(same_bits(train(job), expected));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, Resume, kEveryKind, kind_name);

}  // namespace
}  // namespace overspill::test
