#pragma once

#include <cstddef>
#include <span>

#include "overspill/dtype.h"
#include "overspill/error.h"
#include "overspill/stream.h"

namespace overspill::detail {

/// A failed collective. It names no rank: the watchdog finds out which one caused it.
class CollectiveError final : public RankError {
 public:
  using RankError::RankError;
};

/// Collectives on device memory, queued on a stream. One thread at a time issues them, and every
/// rank issues the same ones in the same order. `count` is the elements of one rank's part, and
/// `whole` holds all the parts in rank order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// `part` is either this rank's place in `whole`, or apart from it.
  virtual void all_gather(const void* part, void* whole, std::size_t count, DType dtype,
                          Stream stream) = 0;

  /// Leaves the sum of this rank's part in its place. The other parts are then undefined.
  virtual void reduce_scatter(void* whole, std::size_t count, DType dtype, Stream stream) = 0;

  /// Leaves the same bits on every rank.
  virtual void all_reduce(void* whole, std::size_t count, DType dtype, Stream stream) = 0;

  /// Times all-gathers that fill `memory`, and returns the bytes that a rank sends in a second.
  /// Zero means that it cannot tell.
  virtual double measure_bandwidth(std::span<std::byte> /*memory*/) { return 0; }

  /// Throws if a queued collective has failed. Any thread may call this and `abort` at any time.
  virtual void check() = 0;

  /// Makes queued collectives end, with undefined results, and later ones fail. It may hang.
  virtual void abort() noexcept = 0;

  /// The orderly end, on all ranks, when nothing is queued.
  virtual void finish() = 0;
};

}  // namespace overspill::detail
