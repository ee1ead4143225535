// Frozen tensors of types that the engine does not compute with.

#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

ModelSpec mixed_model() {
  return {{"base",
           {{"packed", {40'001}, DType::Bytes, false},
            {"adapter", {300}},
            {"halves", {1001, 3}, DType::Bytes, false, "F16"},
            {"longs", {5}, DType::Bytes, false, "I64"}}}};
}

std::vector<std::byte> bytes_of_tensor(std::size_t index) {
  const TensorSpec spec = mixed_model()[0].tensors[index];
  std::vector<std::byte> bytes(spec.elements() * size_of(spec.dtype));
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::byte((i * 7 + index) % 251);
  return bytes;
}

void fill_mixed(TensorId id, std::uint64_t first, std::span<std::byte> out) {
  const std::size_t width = size_of(mixed_model()[0].tensors[id.index].dtype);
  std::copy_n(&bytes_of_tensor(id.index)[first * width], out.size(), out.begin());
}

class FrozenBytes : public testing::TestWithParam<Kind> {
 protected:
  /// Fills an engine, and checks what it then lends and reads.
  void check(int ranks, Tier home, const std::function<void(Engine&)>& fill) {
    on_ranks(ranks, [&](const World& world) {
      const bool gpu = GetParam() == Kind::Gpu;
      const auto device = open_device(GetParam(), world.rank);
      Engine engine =
          detail::Backends{.device = gpu ? nullptr : device, .tuning = {.tile_elements = 16384}}
              .open(mixed_model(),
                    {.stage = 3,
                     .weights = home,
                     .device = gpu ? DeviceKind::Cuda : DeviceKind::Cpu,
                     .nvme_dirs = {scratch_.path()}},
                    world);
      fill(engine);
      const offload::OwnedStream stream(*device);
      const Pinned host(*device, 1 << 16);
      for (const std::size_t index : {0, 2, 3}) {
        const std::vector<std::byte> expected = bytes_of_tensor(index);
        const Weights weights = engine.fetch(0, stream.get());
        const std::span<const std::byte> lent = weights.get<std::byte>(index);
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(lent.data()) % 256, 0);
        device->copy(stream.get(), offload::CopyKind::Down, host.data(), lent.data(), lent.size());
        device->record(stream.get())->synchronize();
        EXPECT_TRUE(std::ranges::equal(std::span(host.data(), lent.size()), expected));
        const std::size_t first = std::min<std::size_t>(2049, expected.size() / 2);
        std::vector<std::byte> end(expected.size() - first);
        engine.read({0, index}, Field::Weight, DType::Bytes, end, first);
        EXPECT_TRUE(std::ranges::equal(end, std::span(expected).subspan(first)));
      }
      engine.close();
    });
  }

  Scratch scratch_;
};

TEST_P(FrozenBytes, AreLentWrittenSavedAndExportedUnchanged) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 1);
  for (const Tier home : kTiers) {
    check(1, home, [&](Engine& engine) {
      engine.load_weights(fill_mixed);
      engine.write({0, 2}, std::vector<std::byte>(6006));
      engine.write({0, 2}, bytes_of_tensor(2));
      engine.save(scratch_.path() / "save");
      engine.export_weights(scratch_.path() / "export", DType::BFloat16);
    });
    check(1, home, [&](Engine& engine) { engine.load(scratch_.path() / "save"); });
    check(1, home, [&](Engine& engine) { engine.load_weights(scratch_.path() / "export"); });
  }
}

TEST_P(FrozenBytes, AreShardedAndResharded) {
  SKIP_UNLESS_AVAILABLE(GetParam(), 3);
  check(2, Tier::Nvme, [&](Engine& engine) {
    engine.load_weights(fill_mixed);
    engine.save(scratch_.path() / "save");
  });
  check(3, Tier::Host, [&](Engine& engine) { engine.load(scratch_.path() / "save"); });
}

INSTANTIATE_TEST_SUITE_P(On, FrozenBytes, kEveryKind, kind_name);

TEST(FrozenBytesMisused, AreRefusedWithTheCause) {
  const Config cpu{.device = DeviceKind::Cpu};
  const Scratch scratch;
  EXPECT_TRUE(throws<ConfigError>(
      [&] {
        Engine({{"u", {{"t", {4}, DType::Bytes}}}}, cpu);
      },
      {"'t'", "Freeze"}));
  EXPECT_TRUE(throws<ConfigError>(
      [&] {
        Engine({{"u", {{"t", {4}, DType::Bytes, false, "half"}}}}, cpu);
      },
      {"'half'"}));
  Engine engine(mixed_model(), cpu);
  engine.load_weights(fill_mixed);
  std::vector<std::byte> out(4);
  EXPECT_TRUE(throws<ConfigError>([&] {
    engine.read({0, 0}, Field::Weight, DType::Float32, out);
  }));
  EXPECT_TRUE(throws<ConfigError>([&] { engine.read({0, 1}, Field::Weight, DType::Bytes, out); }));
  EXPECT_TRUE(throws<ConfigError>([&] { engine.export_weights(scratch.path(), DType::Bytes); }));

  engine.save(scratch.path() / "save");
  engine.export_weights(scratch.path() / "export");
  ModelSpec other = mixed_model();
  other[0].tensors[2].element_type = "I16";
  EXPECT_TRUE(throws<CheckpointError>([&] { Engine(other, cpu).load(scratch.path() / "save"); },
                                      {"F16", "I16"}));
  EXPECT_TRUE(throws<CheckpointError>(
      [&] { Engine(other, cpu).load_weights(scratch.path() / "export"); }, {"F16", "I16"}));
}

}  // namespace
}  // namespace overspill::test
