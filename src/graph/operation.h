#pragma once

// What the schedule asks for, as plain data.

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "kernels/kernels.h"
#include "overspill/stream.h"
#include "src/state/planes.h"

namespace overspill::detail {

/// Operations are numbered as they are scheduled, and depend only on earlier ones.
using OpId = std::uint64_t;

/// The order in which a lane serves what is ready. From `Activations` on it is background work.
enum class Urgency : std::uint8_t { Fetch, Normal, Activations, Update, Write, Moments, ReadAhead };

/// Between neighbouring tiers, or within the device or the host.
struct Move {
  Region from;
  Region to;
  Urgency urgency = Urgency::Normal;
};

/// Marks a slot's old contents as dead before it is refilled.
struct Discard {
  Region slot;
};

/// `sum = keep * sum + addend`, where an empty addend is zero.
struct Accumulate {
  Array sum;
  Array addend;
  float keep = 0;
};

struct SumSquares {
  Array values;
  Region sums;
};

/// Adds doubles in order, on the host.
struct Total {
  Region sums;
  Region total;
};

struct Update {
  PlaneArrays planes;
  std::vector<kernels::AdamSegment> segments;
  Region gate;  ///< If not empty, a total that must be finite for anything to change.
  kernels::AdamPass pass = kernels::AdamPass::Whole;
  Urgency urgency = Urgency::Normal;
};

struct Collective {
  enum class Kind : std::uint8_t { AllGather, ReduceScatter, AllReduce };

  Kind kind = Kind::AllGather;
  Array whole;
  Region part;  ///< This rank's input to an all-gather.
  Stream after;
};

/// The trainer's own use of memory, on a stream or else on its thread. It lasts until `leave`.
struct Visit {
  std::vector<Region> reads;
  std::vector<Region> writes;
  std::optional<Stream> stream;
  std::optional<std::size_t> unit;
  bool adds = false;  ///< It adds to what it writes. Otherwise the old contents are dead.
};

using Operation =
    std::variant<Move, Discard, Accumulate, SumSquares, Total, Update, Collective, Visit>;

/// Something that works in parallel with the rest. From `Up` on, each is a stream of the device.
enum class Lane : std::uint8_t { Disk, Host, Up, Down, Compute, Collectives, Trainer };

inline constexpr std::size_t kLanes = 7;

Lane lane_of(const Operation& operation);
Urgency urgency_of(const Operation& operation);

/// A stream cannot reorder what it has been given. So background work is queued on one only when it
/// can start at once, and only a little at a time, which lets a fetch get ahead of it.
constexpr bool in_background(Urgency urgency) {
  return urgency >= Urgency::Activations;
}

struct Access {
  Region region;
  bool writes = false;
};

std::vector<Access> accesses_of(const Operation& operation);

/// What an operation moves through its lane. A collective counts the whole array.
std::uint64_t bytes_of(const Operation& operation);

/// Carries out a schedule's operations. The executor and the virtual clock implement it.
class Runtime {
 public:
  virtual ~Runtime() = default;

  /// A collective has been issued on return, and a visit has begun. The rest happen later.
  virtual void add(OpId id, Operation operation, std::span<const OpId> after) = 0;

  virtual void leave(OpId visit) noexcept = 0;
  virtual bool finished(OpId id) = 0;

  /// Orders the stream after every collective so far.
  virtual void fence(Stream stream) = 0;

  /// Waits for everything that does not itself wait for a visit to end.
  virtual void drain() = 0;

  /// Throws the first failure, if there has been one.
  virtual void check() = 0;

  /// For use during a visit, as is `pack`, which queues its work on the trainer's stream.
  virtual std::span<std::byte> memory(const Region& region) = 0;
  virtual void pack(std::vector<kernels::Accumulation> pieces, Stream stream) = 0;
};

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace overspill::detail
