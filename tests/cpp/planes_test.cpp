// The table of planes, and the rings that are sized from it.

#include "src/schedule/ring.h"
#include "tests/cpp/support/rig.h"

namespace overspill::test {
namespace {

using detail::Workspace;

TEST(Planes, HaveTheBytesThatTheManualGives) {
  EXPECT_EQ(bytes_in(detail::planes_of({DType::BFloat16})), 14);
  EXPECT_EQ(bytes_in(detail::planes_of({DType::BFloat16, true, Precision::Float32})), 16);
  EXPECT_EQ(bytes_in(detail::planes_of({DType::Float32})), 16);
  EXPECT_EQ(bytes_in(detail::planes_of({DType::BFloat16, false})), 2);
  EXPECT_EQ(detail::update_traffic(DType::BFloat16), 26);
  for (const detail::PlaneSpec& spec : detail::kPlanes) EXPECT_EQ(&spec_of(spec.plane), &spec);
}

TEST(Planes, ANumberThatIsNoDtypeIsRefused) {
  const auto unknown = static_cast<DType>(detail::kEveryDType.size());
  const Config config{.device = DeviceKind::Cpu};
  EXPECT_TRUE(throws<ConfigError>(
      [&] {
        Engine({{"u", {{"t", {4}, unknown}}}}, config);
      },
      {"dtype"}));
  Engine engine({{"u", {{"t", {4}}}}}, config);
  engine.load_weights([](auto...) {});
  std::array<std::byte, 8> out{};
  EXPECT_TRUE(throws<ConfigError>(
      [&] {
        engine.read({0, 0}, Field::Weight, unknown, out);
      },
      {"dtype"}));
  EXPECT_TRUE(throws<ConfigError>([&] { engine.export_weights("unwritten", unknown); }, {"dtype"}));
}

TEST(Ring, NeverGivesOutABufferThatIsHeld) {
  detail::Ring ring({{Tier::Host, 0, 8192}, 2});
  const detail::Array tile{{Tier::Nvme, 0, 4096}};
  const Workspace held(ring, tile);
  for (int turn = 0; turn < 3; ++turn) {
    const Workspace next(ring, tile);
    EXPECT_NE(next->region.offset, held->region.offset);
    EXPECT_TRUE(throws<Error>([&] { Workspace(ring, tile); }, {"too few staging buffers"}));
  }
}

}  // namespace
}  // namespace overspill::test
