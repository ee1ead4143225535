#pragma once

#include <cstdint>

#include "overspill/tier.h"

namespace overspill::offload {

/// A range of one tier's address space. It names memory without being able to touch it.
struct Region {
  Tier tier = Tier::Device;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  Region slice(std::uint64_t start, std::uint64_t length) const {
    return {tier, offset + start, length};
  }
  bool empty() const { return bytes == 0; }
  bool operator==(const Region&) const = default;
};

}  // namespace overspill::offload
