#pragma once

// The build reads the version from these three lines.
#define OVERSPILL_VERSION_MAJOR 0
#define OVERSPILL_VERSION_MINOR 3
#define OVERSPILL_VERSION_PATCH 0

/// For comparisons in `#if`: 1.2.3 is 10203.
#define OVERSPILL_VERSION \
  (OVERSPILL_VERSION_MAJOR * 10000 + OVERSPILL_VERSION_MINOR * 100 + OVERSPILL_VERSION_PATCH)
