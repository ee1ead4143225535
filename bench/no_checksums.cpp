// Preloaded in place of xxHash, to time a step without the scratch space's checksums. The engine
// has no switch for them.

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::uint64_t XXH3_64bits(const void*, std::size_t) {
  return 0;
}

extern "C" std::uint64_t XXH3_64bits_dispatch(const void*, std::size_t) {
  return 0;
}
// NOLINTEND(readability-identifier-naming)
