// The kernels' other rules, and the calls for an optimizer of the trainer's own.

#include <cmath>
#include <numeric>

#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

/// The second tensor begins and ends inside pages, and spans the ranks' shards.
const ModelSpec kOneUnit{{"unit", {{"small", {5}}, {"large", {211, 199}}, {"last", {77}}}}};
constexpr TensorId kLarge{0, 1};
constexpr std::size_t kLargeCount = std::size_t{211} * 199;

std::vector<float> waves(double frequency, std::size_t count = kLargeCount) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(std::sin(frequency * static_cast<double>(i + 1)));
  }
  return values;
}

std::vector<float> field_of(Engine& engine, TensorId id, Field field = Field::Weight) {
  std::vector<float> values(kOneUnit[0].tensors[id.index].elements());
  engine.read(id, field, DType::Float32, std::as_writable_bytes(std::span(values)));
  return values;
}

/// PyTorch's arithmetic for one element, in float64.
struct ByTheBook {
  double weight = 0, m = 0, v = 0;

  void step(const Group& g, double gradient, int t) {
    double d = (g.maximize ? -gradient : gradient) + g.weight_decay * weight;
    if (g.rule == Rule::Adam) {
      m += (1 - g.beta1) * (d - m);
      v += (1 - g.beta2) * (d * d - v);
      d = m / (1 - std::pow(g.beta1, t)) / (std::sqrt(v / (1 - std::pow(g.beta2, t))) + g.eps);
    } else if (g.momentum > 0) {
      m = t == 1 ? d : g.momentum * m + (1 - g.dampening) * d;
      d = g.nesterov ? d + g.momentum * m : m;
    }
    weight -= g.lr * d;
  }
};

class Optimizers : public testing::TestWithParam<Kind> {
 protected:
  using Body = std::function<void(Engine&, offload::Device&, Stream)>;

  /// Runs the body with all state on the device, in RAM and on a drive.
  static void in_each_home(int ranks, const Body& body) {
    for (const Tier home : {Tier::Device, Tier::Host, Tier::Nvme}) {
      const Scratch scratch;
      Config config{.weights = home, .gradients = home, .optimizer = home};
      config.nvme_dirs = {scratch.path()};
      config.device_memory = config.host_memory = 64 << 20;
      on_ranks(ranks, [&](const World& world) {
        const auto device = open_device(GetParam(), world.local_rank);
        detail::Backends backends{.tuning = {.tile_elements = 16384}};
        Config own = config;
        own.set("device", GetParam() == Kind::Gpu ? "cuda" : "cpu");
        if (GetParam() != Kind::Gpu) backends.device = device;
        Engine engine = backends.open(kOneUnit, own, world);
        engine.load_weights([](TensorId, std::uint64_t, std::span<std::byte> out) {
          std::fill_n(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float), 0.5F);
        });
        const offload::OwnedStream stream(*device);
        body(engine, *device, stream.get());
        engine.close();
      });
    }
  }
};

TEST_P(Optimizers, AdamAndSgdFollowPyTorchsArithmetic) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  const std::array rules{Group{.eps = 1e-3, .rule = Rule::Adam, .maximize = true},
                         Group{.rule = Rule::Sgd},
                         Group{.rule = Rule::Sgd, .momentum = 0.9, .dampening = 0.3},
                         Group{.rule = Rule::Sgd, .momentum = 0.8, .nesterov = true}};
  in_each_home(1, [&](Engine& engine, offload::Device&, Stream) {
    std::vector<ByTheBook> expected(kLargeCount, {.weight = 0.5});
    for (Group group : rules) {
      group.tensors = {kLarge};
      group.lr = 0.1;
      engine.reset_optimizer(group.tensors);
      for (ByTheBook& each : expected) each = {each.weight};
      for (int t = 1; t <= 3; ++t) {
        const std::vector<float> gradient = waves(t);
        engine.write_gradient(kLarge, gradient);
        engine.scale_gradients(group.tensors, std::array{0.25});
        engine.step({&group, 1});
        for (std::size_t i = 0; i < kLargeCount; ++i) expected[i].step(group, gradient[i] / 4, t);
      }
      const std::vector<float> weights = field_of(engine, kLarge);
      for (std::size_t i = 0; i < kLargeCount; ++i)
        ASSERT_NEAR(weights[i], expected[i].weight, 1e-5);
    }
  });
}

TEST_P(Optimizers, WholeArraysReachOneRankAndComeBackWithoutTouchingTheirNeighbours) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  in_each_home(3, [&](Engine& engine, offload::Device& device, Stream stream) {
    const Group group{.tensors = {kLarge}, .rule = Rule::Own};
    const std::vector<float> gradient = waves(1);
    OnDevice gradient_here(device, stream, waves(0));
    OnDevice state(device, stream, waves(2));
    const auto array = [&](Part part, const OnDevice& memory) {
      void* mine = engine.rank() == 1 ? memory.data() : nullptr;
      return WholeArray{kLarge, part, kLargeCount * sizeof(float), mine};
    };
    engine.write_gradient(kLarge, gradient);
    const double squares =
        std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0);
    EXPECT_NEAR(engine.grad_norm(group.tensors), std::sqrt(squares), 1e-3);

    engine.copy_out(std::array{array(Part::Gradient, gradient_here)}, {}, stream);
    const std::vector<float> seen = gradient_here.read<float>();
    for (std::size_t i = 0; engine.rank() == 1 && i < kLargeCount; ++i) {
      ASSERT_NEAR(seen[i] * engine.gradient_scale(kLarge), gradient[i], 1e-6);
    }
    engine.copy_in(std::array{array(Part::Weight, state), array(Part::SecondMoment, state)},
                   stream);
    engine.step({&group, 1}, stream);
    EXPECT_FALSE(engine.has_gradient(kLarge));
    EXPECT_TRUE(field_of(engine, kLarge) == waves(2));
    EXPECT_TRUE(field_of(engine, kLarge, Field::ExpAvgSq) == waves(2));
    EXPECT_TRUE(field_of(engine, {0, 0}) == std::vector(5, 0.5F));
    EXPECT_TRUE(field_of(engine, {0, 2}) == std::vector(77, 0.5F));
    engine.synchronize();
  });
}

INSTANTIATE_TEST_SUITE_P(On, Optimizers, kEveryKind, kind_name);

}  // namespace
}  // namespace overspill::test
