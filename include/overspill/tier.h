#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace overspill {

/// Where bytes live, fastest first.
enum class Tier : std::uint8_t { Device, Host, Nvme };

inline constexpr std::array kTiers{Tier::Device, Tier::Host, Tier::Nvme};

constexpr const char* name_of(Tier tier) {
  return std::array{"device", "host", "nvme"}.at(static_cast<std::size_t>(tier));
}

/// One value for each tier.
template <typename T>
struct ByTier {
  std::array<T, kTiers.size()> values{};

  T& operator[](Tier tier) { return values.at(static_cast<std::size_t>(tier)); }
  const T& operator[](Tier tier) const { return values.at(static_cast<std::size_t>(tier)); }
  bool operator==(const ByTier&) const = default;
};

using TierBytes = ByTier<std::uint64_t>;

}  // namespace overspill
