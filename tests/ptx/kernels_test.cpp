// nvcc's output for launch.cu, for Ampere and Blackwell, run without a GPU. The tests fail on:
// - a bit that differs from the host's kernels, since the planner moves arithmetic between the two;
// - an access that is misaligned or outside its array;
// - a barrier that some thread misses, or a race in shared memory;
// - a load or store of under 16 bytes in whole, aligned vectors, which would waste bandwidth;
// - an unknown instruction. Add its row to instructions.py, or its syntax to translate.py.
// mutate.py plants faults at every barrier, wide store and square root, and the tests must find
// all.

#include <gtest/gtest.h>

#include <fstream>
#include <numeric>

#include "kernels/cuda/work.h"
#include "tests/ptx/comparisons.h"
#include "tests/ptx/gpu.h"

namespace overspill::ptx {
namespace {

void compare_every_kernel(const Shape& shape) {
  compare_adamw(shape);
  compare_accumulate(shape);
  compare_sum_squares(shape);
}

/// Two blocks of threads, and part of one.
const Shape kWholeVectors{{2048 + 128, 264}};

/// More pieces than one launch takes.
Shape ragged(std::size_t skew) {
  Shape shape{std::vector<std::size_t>(kernels::cuda::kBatch), skew};
  std::iota(shape.lengths.begin(), shape.lengths.end(), 0);
  shape.lengths.insert(shape.lengths.end(), {127, 128, 129, 2049});
  return shape;
}

/// By architecture. nvcc has another optimizer for Blackwell.
class Ptx : public testing::TestWithParam<std::string> {
 protected:
  Gpu gpu_{GetParam()};
};

TEST_P(Ptx, HasOnlyInstructionsThatTheTranslatorKnows) {
  EXPECT_EQ(modules().at(GetParam()).unknown, std::vector<std::string>{});
}

TEST_P(Ptx, MovesWholeVectorsSixteenBytesAtATime) {
  EXPECT_NO_THROW(compare_every_kernel(kWholeVectors));
}

TEST_P(Ptx, GivesTheHostsBitsAtEveryLengthAndAlignment) {
  for (const std::size_t skew : {0, 1}) {
    EXPECT_NO_THROW(compare_every_kernel(ragged(skew)));
    EXPECT_NO_THROW(
        compare_sum_squares({{kernels::kNormBlock, 2 * kernels::kNormBlock + 9}, skew}));
  }
}

TEST_P(Ptx, GivesTheHostsBitsWhereThreadsStride) {
  const Shape beyond_the_largest_grid{.lengths = {1026 * 2048 + 5}, .every_variant = false};
  EXPECT_NO_THROW(compare_adamw(beyond_the_largest_grid));
  EXPECT_NO_THROW(compare_accumulate(beyond_the_largest_grid));
}

TEST_P(Ptx, EveryKernelIsLoadedAtTheStartAndCompared) {
  std::set<std::string> all;
  for (const auto& kernel : modules().at(GetParam()).kernels) all.insert(kernel.first);
  EXPECT_EQ(kernels::cuda::load_kernels(), 0);
  EXPECT_EQ(gpu_.loaded(), all);
  compare_every_kernel({{8}});
  EXPECT_EQ(gpu_.launched(), all);
}

std::vector<std::string> architectures() {
  std::vector<std::string> names;
  for (const auto& module : modules()) {
    if (module.first != "mutated") names.push_back(module.first);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Of, Ptx, testing::ValuesIn(architectures()),
                         [](const auto& info) { return info.param; });

std::string fault_of(u64 mutant) {
  const Gpu gpu("mutated", mutant);
  try {
    compare_every_kernel(kWholeVectors);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "";
}

/// Each mutant of this kind must give that fault. Returns how many there are.
int count_caught(const std::string& kind, const std::string& fault) {
  int count = 0;
  std::ifstream file(MUTATED_PTX);
  const std::string mark = "// mutant ";
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(mark) || !line.ends_with(": " + kind)) continue;
    const std::string found = fault_of(std::stoul(line.substr(mark.size())));
    EXPECT_TRUE(found.starts_with(fault)) << line << " gave '" << found << "'";
    ++count;
  }
  return count;
}

TEST(PtxMutants, ChangeNothingUntilOneIsChosen) {
  EXPECT_EQ(fault_of(0), "");
}

TEST(PtxMutants, WithoutAnyOneBarrierFail) {
  EXPECT_EQ(count_caught("no barrier", "a race"), 3);
  EXPECT_EQ(count_caught("one thread leaves", "a barrier that not all threads reach"), 3);
}

TEST(PtxMutants, WithAnyOneStoreNarrowedOrMovedFail) {
  // Ten for Adam, six for SGD, five in the kernel for int8, and three in the accumulating one.
  EXPECT_EQ(count_caught("narrow store", "a narrow access: 4 bytes"), 24);
  EXPECT_EQ(count_caught("misaligned store", "a misaligned access"), 24);
  EXPECT_EQ(count_caught("stray store", "an access outside"), 24);
}

TEST(PtxMutants, WithOtherArithmeticFail) {
  EXPECT_GT(count_caught("last bit of a root", "other bits than the host's"), 0);
  const int unknown = count_caught("approximate root", "an unknown instruction: sqrt.approx");
  EXPECT_GT(unknown, 0);
  EXPECT_EQ(modules().at("mutated").unknown.size(), unknown);
}

}  // namespace
}  // namespace overspill::ptx
