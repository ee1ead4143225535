#include <hwy/targets.h>

#include <cmath>

#include "kernels/compact.h"
#include "kernels/host/host_kernels.h"
#include "kernels/host/simd.h"
#include "tests/cpp/support/rig.h"
#include "tests/cpp/support/values.h"

namespace overspill::test {
namespace {

using kernels::AdamSegment;

constexpr std::int64_t kGpu = 0;

/// Every length from 0 to 130 and a long one, with an element between them that is in none.
struct Segments {
  Segments() {
    for (std::size_t length = 0; length <= 131; ++length) {
      all.push_back({total, length == 131 ? 70001 : length, {}});
      total += all.back().count + 1;
      inside.resize(total - 1, true);
      inside.push_back(false);
    }
  }

  std::vector<AdamSegment> all;
  std::vector<bool> inside;
  std::size_t total = 0;
};

class Kernel : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    const Kind kind = GetParam() == kGpu ? Kind::Gpu : Kind::Cpu;
    SKIP_UNLESS_AVAILABLE(kind, 1);
    hwy::SetSupportedTargetsForTest(GetParam());
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
    if (kind == Kind::Cpu) {
      ASSERT_STREQ(kernels::simd::target_name(), hwy::TargetName(GetParam()));
    }
    device_ = open_device(kind);
    stream_.emplace(*device_);
    table_ = kind == Kind::Gpu ? detail::make_gpu_kernels() : kernels::make_host_kernels(2);
  }

  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }

  template <typename T>
  OnDevice upload(const std::vector<T>& values) {
    return {*device_, stream_->get(), values};
  }

  void run(const std::function<void(void*)>& work) {
    device_->launch(stream_->get(), "test", work);
    device_->record(stream_->get())->synchronize();
  }

  /// Updates the master weights and the moments in place.
  void adamw(DType dtype, DType gradient_dtype, std::span<const AdamSegment> segments,
             std::vector<float>& master, std::vector<float>& m, std::vector<float>& v,
             const std::vector<float>& g, kernels::AdamPass pass = kernels::AdamPass::Whole) {
    const bool split = dtype == DType::BFloat16;
    std::vector<BFloat16> top(master.size());
    std::vector<std::int16_t> rest(master.size());
    for (std::size_t i = 0; i < master.size(); ++i) kernels::split(master[i], top[i], rest[i]);
    OnDevice weight = split ? upload(top) : upload(master);
    OnDevice remainder = upload(rest);
    OnDevice exp_avg = upload(m);
    OnDevice exp_avg_sq = upload(v);
    const OnDevice gradient = upload(stored_as(gradient_dtype, g));
    run([&](void* stream) {
      table_->adamw(
          {weight.data(), split ? remainder.data<std::int16_t>() : nullptr, exp_avg.data<float>(),
           exp_avg_sq.data<float>(), gradient.data(), dtype, gradient_dtype, pass},
          segments, stream);
    });
    m = exp_avg.read<float>();
    v = exp_avg_sq.read<float>();
    if (!split) {
      master = weight.read<float>();
      return;
    }
    top = weight.read<BFloat16>();
    rest = remainder.read<std::int16_t>();
    std::transform(top.begin(), top.end(), rest.begin(), master.begin(), kernels::join);
  }

  std::shared_ptr<offload::Device> device_;
  std::optional<offload::OwnedStream> stream_;
  std::unique_ptr<kernels::Kernels> table_;
  Segments segments_;
};

TEST_P(Kernel, AdamWAgreesWithFloat64AtEveryLength) {
  const std::size_t count = segments_.total;
  for (int variant = 0; variant < 8; ++variant) {
    SCOPED_TRACE(variant);
    const DType gradient_dtype = kDTypes.at(variant / 2 % 2);
    const kernels::AdamSettings s{0.1, variant < 4 ? 0.9 : 0.2, 0.99, 1e-3, 0.3};
    for (AdamSegment& segment : segments_.all) segment.scalars = kernels::adam_scalars(s, 3, 0.7);
    const auto g = random_values(count, 1, gradient_dtype);
    const auto w0 = random_values(count, 2);
    const auto m0 = random_values(count, 3);
    auto v0 = random_values(count, 4);
    for (float& value : v0) value = value * value + 0.1F;
    auto [w, m, v] = std::tuple(w0, m0, v0);
    adamw(kDTypes.at(variant % 2), gradient_dtype, segments_.all, w, m, v, g);

    for (std::size_t i = 0; i < count; ++i) {
      if (!segments_.inside[i]) {
        ASSERT_EQ(std::tie(w[i], m[i], v[i]), std::tie(w0[i], m0[i], v0[i])) << i;
        continue;
      }
      const double mean = s.beta1 * m0[i] + (1 - s.beta1) * 0.7 * g[i];
      const double square = s.beta2 * v0[i] + (1 - s.beta2) * 0.49 * g[i] * g[i];
      const double move = s.lr * mean / (1 - std::pow(s.beta1, 3)) /
                          (std::sqrt(square / (1 - std::pow(s.beta2, 3))) + s.eps);
      ASSERT_NEAR(m[i], mean, 5e-7) << i;
      ASSERT_NEAR(v[i], square, 3e-7 * square) << i;
      ASSERT_NEAR(w[i], w0[i] * (1 - s.lr * s.weight_decay) - move, 5e-7) << i;
    }
  }
}

TEST_P(Kernel, AdamWKeepsAllBitsOfTheMasterAndKeepsNans) {
  std::vector<float> master;
  for (std::uint32_t top = 0; top <= 0xffff; ++top) {
    for (const std::uint32_t low : {0x0000, 0x7fff, 0x8000, 0xffff}) {
      master.push_back(std::bit_cast<float>(top << 16 | low));
    }
  }
  const std::vector<float> before = master;
  const std::vector<float> zeros(master.size());
  auto [m, v] = std::pair(zeros, zeros);
  const AdamSegment unchanged{0, master.size(), kernels::adam_scalars({0, 0.9, 0.9, 1, 0}, 1, 1)};
  adamw(DType::BFloat16, DType::Float32, {&unchanged, 1}, master, m, v, zeros);
  for (std::size_t i = 0; i < master.size(); ++i) {
    ASSERT_TRUE(std::isnan(before[i]) ? std::isnan(master[i]) : master[i] == before[i]) << i;
  }
}

TEST_P(Kernel, AdamWGivesTheBitsOfTheScalarCodeInOnePassOrTwo) {
  using kernels::AdamPass;
  constexpr std::size_t kCount = 100'003;
  const auto bits = [](const auto& values) { return stored_as(DType::Float32, values); };
  for (int variant = 0; variant < 8; ++variant) {
    SCOPED_TRACE(variant);
    const DType dtype = kDTypes.at(variant % 2);
    const DType gradient_dtype = kDTypes.at(variant / 2 % 2);
    const kernels::AdamSettings s{0.1, variant < 4 ? 0.9 : 0.2, 0.99, variant < 4 ? 1e-8 : 0, 0.3};
    const std::array all{AdamSegment{0, kCount, kernels::adam_scalars(s, 3, 0.7)}};
    const auto g = awkward_values(kCount, 1, gradient_dtype);
    const auto w0 = awkward_values(kCount, 2);
    const auto m0 = awkward_values(kCount, 3);
    auto v0 = awkward_values(kCount, 4);
    for (float& value : v0) value = std::abs(value);
    auto [w1, m1, v1] = std::tuple(w0, m0, v0);
    for (std::size_t i = 0; i < kCount; ++i) {
      kernels::advance_moments(all[0].scalars, g[i], m1[i], v1[i]);
      w1[i] = kernels::advance_weight(all[0].scalars, w1[i], m1[i], v1[i]);
    }
    for (const AdamPass pass : {AdamPass::Whole, AdamPass::Weights, AdamPass::Moments}) {
      auto [w, m, v] = std::tuple(w0, m0, v0);
      adamw(dtype, gradient_dtype, all, w, m, v, g, pass);
      EXPECT_TRUE(bits(w) == bits(pass == AdamPass::Moments ? w0 : w1));
      EXPECT_TRUE(bits(m) == bits(pass == AdamPass::Weights ? m0 : m1));
      EXPECT_TRUE(bits(v) == bits(pass == AdamPass::Weights ? v0 : v1));
    }
  }
}

/// A tensor's state with compact moments, in the scalar code.
struct CompactState {
  CompactState(MomentType type, std::size_t count)
      : type(type),
        weight(random_values(count, 2)),
        m(count),
        v(count),
        codes(count),
        scales(count / kernels::kMomentBlock + 1) {}

  void update(const AdamSegment& segment, const std::vector<float>& g) {
    for (std::size_t start = 0; start < segment.count; start += kernels::kMomentBlock) {
      const AdamSegment block =
          segment.part(start, std::min(kernels::kMomentBlock, segment.count - start));
      kernels::BlockScale& scale = scales[block.first / kernels::kMomentBlock];
      std::array<float, kernels::kMomentBlock> first{};
      std::array<float, kernels::kMomentBlock> second{};
      for (std::size_t j = 0, i = block.first; j < block.count; ++j, ++i) {
        first[j] = kernels::widen(m[i]);
        second[j] = kernels::widen(v[i]);
        if (type == MomentType::Int8) kernels::decode(codes[i], scale, first[j], second[j]);
        kernels::advance_moments(block.scalars, g[i], first[j], second[j]);
        weight[i] = kernels::advance_weight(block.scalars, weight[i], first[j], second[j]);
        if (type == MomentType::Int8) continue;
        kernels::round_moments(first[j], second[j], kernels::noise_at(block.seed, j), m[i], v[i]);
      }
      if (type != MomentType::Int8) continue;
      scale = kernels::encode_block(first.data(), second.data(), block.count, block.seed,
                                    &codes[block.first]);
    }
  }

  MomentType type;
  std::vector<float> weight;
  std::vector<BFloat16> m, v;
  std::vector<std::uint16_t> codes;
  std::vector<kernels::BlockScale> scales;
};

TEST_P(Kernel, CompactMomentsGiveTheBitsOfTheScalarCodeInOnePassOrTwo) {
  using kernels::AdamPass;
  std::vector<AdamSegment> segments;
  std::size_t count = 0;
  for (const std::size_t length : {1, 7, 8, 9, 127, 128, 129, 511, 513, 2049, 70'001}) {
    segments.push_back({count, length, {}});
    count += (length / kernels::kMomentBlock + 1) * kernels::kMomentBlock;
  }
  const auto same = []<typename T>(OnDevice& actual, const std::vector<T>& expected) {
    return std::memcmp(actual.read<T>().data(), expected.data(), sizeof(T) * expected.size()) == 0;
  };
  for (const MomentType type : {MomentType::BFloat16, MomentType::Int8}) {
    CompactState state(type, count);
    OnDevice weight = upload(state.weight);
    OnDevice m = upload(state.m);
    OnDevice v = upload(state.v);
    OnDevice codes = upload(state.codes);
    OnDevice scales = upload(state.scales);
    for (unsigned step = 1; step <= 4; ++step) {
      SCOPED_TRACE(testing::Message() << name_of(type) << ", step " << step);
      std::vector<float> g = step < 3 ? awkward_values(count, step) : random_values(count, step);
      std::fill_n(g.end() - 1000, 400, 0.0F);  // Whole blocks stay at zero.
      for (AdamSegment& segment : segments) {
        segment.scalars = kernels::adam_scalars({0.1, 0.9, 0.99, 1e-8, 0.3}, step, 0.7);
        segment.seed = step * 0x12345679U + static_cast<std::uint32_t>(segment.first);
        state.update(segment, g);
      }
      const OnDevice gradient = upload(g);
      for (const AdamPass pass : step % 2 == 1
                                     ? std::vector{AdamPass::Whole}
                                     : std::vector{AdamPass::Weights, AdamPass::Moments}) {
        run([&](void* stream) {
          table_->adamw({weight.data(), nullptr, m.data(), v.data(), gradient.data(),
                         DType::Float32, DType::Float32, pass, type, codes.data<std::uint16_t>(),
                         scales.data<kernels::BlockScale>()},
                        segments, stream);
        });
      }
      ASSERT_TRUE(same(weight, state.weight));
      ASSERT_TRUE(same(m, state.m) && same(v, state.v));
      ASSERT_TRUE(same(codes, state.codes) && same(scales, state.scales));
    }
  }
}

TEST_P(Kernel, NoTinyGradientMakesAHugeStep) {
  const std::vector<float> g = awkward_values(10'000, 1);
  const std::vector<float> zeros(g.size());
  auto [w, m, v] = std::tuple(zeros, zeros, zeros);
  const std::array all{
      AdamSegment{0, g.size(), kernels::adam_scalars({1, 0.9, 0.99999, 1e-30, 0}, 1, 1)}};
  adamw(DType::Float32, DType::Float32, all, w, m, v, g);
  for (const float weight : w) ASSERT_LE(std::abs(weight), 1.001);
}

TEST_P(Kernel, SumsGiveTheBitsOfTheScalarCode) {
  for (const std::size_t count : {std::size_t{5001}, kernels::kNormBlock}) {
    const std::vector<float> values = awkward_values(count, 1);
    const std::vector<float> before = awkward_values(count, 2);
    std::vector<float> columns(kernels::kNormColumns);
    std::vector<float> added(count);
    std::vector<float> scaled(count);
    for (std::size_t i = 0; i < count; ++i) {
      float& column = columns[i % columns.size()];
      column = std::fma(values[i], values[i], column);
      added[i] = std::fma(0.3F, before[i], values[i]);
      scaled[i] = 0.3F * before[i];
    }
    for (std::size_t half = columns.size() / 2; half > 0; half /= 2) {
      for (std::size_t i = 0; i < half; ++i) columns[i] += columns[i + half];
    }
    const OnDevice input = upload(values);
    OnDevice squares = upload(std::vector<double>(1));
    OnDevice sum = upload(before);
    OnDevice product = upload(before);
    const std::array pieces{kernels::Accumulation{sum.data(), input.data(), count, 0.3F},
                            kernels::Accumulation{product.data(), nullptr, count, 0.3F}};
    run([&](void* stream) {
      table_->sum_squares(input.data(), DType::Float32, count, squares.data<double>(), stream);
      table_->accumulate(pieces, stream);
    });
    EXPECT_EQ(squares.read<double>()[0], columns[0]);
    EXPECT_TRUE(sum.read<std::byte>() == stored_as(DType::Float32, added));
    EXPECT_TRUE(product.read<std::byte>() == stored_as(DType::Float32, scaled));
  }
}

TEST_P(Kernel, AccumulateAgreesWithFloat64AtEveryLength) {
  for (int variant = 0; variant < 16; ++variant) {
    SCOPED_TRACE(variant);
    const DType dtype = kDTypes.at(variant % 2);
    const DType addend_dtype = kDTypes.at(variant / 2 % 2);
    const float keep = variant / 4 % 2 == 0 ? 0 : 0.5F;
    const bool adds = variant < 8;
    std::vector<float> expected = random_values(segments_.total, 1, dtype);
    const std::vector<float> more = random_values(segments_.total, 2, addend_dtype);
    std::vector<float> before = expected;
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (!segments_.inside[i]) continue;
      expected[i] = static_cast<float>(double{keep} * before[i] + (adds ? more[i] : 0.0));
      if (keep == 0) before[i] = NAN;
    }
    OnDevice sum = upload(stored_as(dtype, before));
    const OnDevice addend = upload(stored_as(addend_dtype, more));
    std::vector<kernels::Accumulation> pieces;
    for (const auto& [first, count, ignored, seed] : segments_.all) {
      pieces.push_back({sum.data<std::byte>() + first * size_of(dtype),
                        adds ? addend.data<std::byte>() + first * size_of(addend_dtype) : nullptr,
                        count, keep, dtype, addend_dtype});
    }
    run([&](void* stream) { table_->accumulate(pieces, stream); });
    EXPECT_TRUE(sum.read<std::byte>() == stored_as(dtype, expected));
  }
}

TEST_P(Kernel, CopiesOfAnySizeAndAlignmentTouchNothingElse) {
  const Bytes from = stored_as(DType::Float32, random_values(40000, 1));
  for (const std::size_t bytes : {0, 1, 131071, 131072, 150001}) {
    for (const std::size_t at : {0, 1, 31, 64, 100}) {
      Bytes to(from.size(), std::byte{7});
      Bytes expected = to;
      std::copy_n(&from[3], bytes, &expected[at]);
      kernels::simd::copy(&to[at], &from[3], bytes);
      ASSERT_TRUE(to == expected) << bytes << " bytes to " << at;
    }
  }
}

TEST_P(Kernel, SumSquaresAgreesWithFloat64AndShowsWhatIsNotFinite) {
  for (const DType dtype : kDTypes) {
    std::vector<float> values = random_values(segments_.total, 1, dtype);
    values[segments_.all[77].first + 76] = NAN;
    values[segments_.all[130].first] = -INFINITY;
    const OnDevice input = upload(stored_as(dtype, values));
    for (const AdamSegment& segment : segments_.all) {
      const std::size_t blocks = (segment.count + kernels::kNormBlock - 1) / kernels::kNormBlock;
      std::vector<double> expected(blocks + 1);
      OnDevice sums = upload(expected);
      for (std::size_t i = 0; i < segment.count; ++i) {
        expected[i / kernels::kNormBlock] += std::pow(double{values[segment.first + i]}, 2);
      }
      run([&](void* stream) {
        table_->sum_squares(input.data<std::byte>() + segment.first * size_of(dtype), dtype,
                            segment.count, sums.data<double>(), stream);
      });
      const std::vector<double> got = sums.read<double>();
      for (std::size_t block = 0; block <= blocks; ++block) {
        ASSERT_EQ(std::isfinite(got[block]), std::isfinite(expected[block])) << segment.count;
        if (!std::isfinite(got[block])) continue;
        ASSERT_NEAR(got[block], expected[block], 3e-6 * expected[block]) << segment.count;
      }
    }
  }
}

std::vector<std::int64_t> targets() {
  std::vector<std::int64_t> all = hwy::SupportedAndGeneratedTargets();
  all.push_back(kGpu);
  return all;
}

INSTANTIATE_TEST_SUITE_P(On, Kernel, testing::ValuesIn(targets()), [](const auto& info) {
  return info.param == kGpu ? "Gpu" : hwy::TargetName(info.param);
});

TEST(SplitMaster, IsExactForEveryFiniteValueAndKeepsNans) {
#ifdef NDEBUG
  constexpr std::uint64_t kStride = 1;
#else
  constexpr std::uint64_t kStride = 4099;  // Sanitizers have nothing to find in integers.
#endif
  std::uint64_t wrong = 0;
  for (std::uint64_t word = 0; word <= 0xffffffff; word += kStride) {
    const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(word));
    BFloat16 weight;
    std::int16_t remainder = 0;
    kernels::split(value, weight, remainder);
    const float joined = kernels::join(weight, remainder);
    const bool tie = (word & 0xffff) == 0x8000;
    const bool right = std::isnan(value)
                           ? std::isnan(joined) && std::isnan(static_cast<float>(weight))
                           : std::bit_cast<std::uint32_t>(joined) == word &&
                                 (tie || weight.bits == BFloat16::from(value).bits);
    wrong += right ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace overspill::test
