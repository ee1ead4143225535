#pragma once

// The part of NCCL's binary interface that the engine loads at run time, as of NCCL 2.14. Later
// releases keep it. With this, a build needs no NCCL. A test compares it with nccl.h.

#include <array>
#include <climits>
#include <cstddef>

namespace overspill::nccl {

inline constexpr int kVersion = 21400;  ///< 2.14.0, the first with non-blocking calls.

enum class Result : int { Success = 0, SystemError = 2, InProgress = 7 };
enum class DataType : int { Uint8 = 1, Float32 = 7, BFloat16 = 9 };
enum class Reduction : int { Sum = 0 };

struct Comm;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// NCCL reads `size` bytes of this, and has defaults for the settings that came later.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kVersion;
  int blocking = 0;
  int cluster_size = INT_MIN;  ///< Not set. It would otherwise be padding that NCCL reads.
};

// The functions, whose names start with "nccl". Each `stream` is a cudaStream_t.
using GetVersion = Result(int* version);
using GetUniqueId = Result(UniqueId* id);
using GetErrorString = const char*(Result result);
using CommInitRankConfig = Result(Comm** comm, int ranks, UniqueId id, int rank, Config* config);
using CommGetAsyncError = Result(Comm* comm, Result* state);
using CommFinalize = Result(Comm* comm);
using CommDestroy = Result(Comm* comm);
using CommAbort = Result(Comm* comm);
using AllGather = Result(const void* in, void* out, std::size_t count, DataType type, Comm* comm,
                         void* stream);
using ReduceScatter = Result(const void* in, void* out, std::size_t count, DataType type,
                             Reduction reduction, Comm* comm, void* stream);
using AllReduce = ReduceScatter;

}  // namespace overspill::nccl
