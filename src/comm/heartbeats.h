#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace overspill::detail {

/// What a rank tells the others about itself.
struct Pulse {
  enum class State : std::uint8_t {
    Working,
    Left,            ///< It ended its engine or its program, with no failure.
    Failed,          ///< The cause is its own.
    FailedWithPeer,  ///< The cause is another rank.
  };

  State state = State::Working;
  std::uint64_t collectives_started = 0;  ///< On its device, which lags behind its thread.
  std::string cause;
};

/// Swaps pulses with every other rank several times a second, on threads of its own, so it goes on
/// whatever the trainer's thread is doing. Any thread may call any function.
class Heartbeats {
 public:
  struct Peer {
    int rank = 0;
    Pulse pulse;
    std::uint64_t beats = 0;
    bool connected = true;
  };

  /// Hangs up at once. Unless they have heard otherwise, the others take this rank for dead.
  virtual ~Heartbeats() = default;

  virtual void set_collectives_started(std::uint64_t count) = 0;

  /// Only the first call counts. A program that exits normally says `Left` by itself.
  virtual void set_ending(Pulse::State state, const std::string& cause) = 0;

  /// Waits, for a second at most, until every rank has heard the ending and has answered.
  virtual void flush() = 0;

  virtual std::vector<Peer> peers() = 0;
};

}  // namespace overspill::detail
