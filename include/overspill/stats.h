#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "overspill/tier.h"

namespace overspill {

/// This rank's totals since the engine was built.
struct Stats {
  std::uint64_t steps = 0;  ///< Taken; skipped ones are not counted.
  std::uint64_t skipped_steps = 0;
  std::uint64_t updates_in_backward = 0;  ///< Units updated before their backward pass ended.
  std::uint64_t fetches = 0;              ///< Units brought into a slot, prefetches included.

  std::string io_backend;  ///< "io_uring", "threads", or "none" when nothing is on NVMe.
  std::string simd;
  std::vector<int> cores;  ///< Where the Adam workers run.

  TierBytes peak_bytes;  ///< What the engine reserved at the start, without the trainer's memory.
  std::uint64_t nvme_read_bytes = 0;
  std::uint64_t nvme_written_bytes = 0;
  std::uint64_t to_device_bytes = 0;
  std::uint64_t from_device_bytes = 0;
  std::uint64_t collective_bytes = 0;  ///< What this rank would send in a ring.

  /// How long the trainer's compute stood still, by what it waited for: "disk", "copies",
  /// "collectives" and "update". "ranks" is how long its thread waited to hear from the others.
  std::map<std::string, double> stall_seconds;

  double checksum_seconds = 0;  ///< The CPU time spent on checking what the drives hold.
};

}  // namespace overspill
