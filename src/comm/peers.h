#pragma once

#include "src/comm/heartbeats.h"

namespace overspill::detail {

/// Judges the other ranks by their heartbeats. Times are seconds on the caller's clock.
class Peers {
 public:
  void update(const std::vector<Heartbeats::Peer>& latest, double now);

  bool any_failed() const;
  bool any_disconnected() const;

  /// How long the quietest rank has been silent, leaving out those that said why they went.
  double longest_silence() const;

  /// What this rank knows of the trouble.
  struct Symptoms {
    double suspect_silence = 0;  ///< A rank that has been quiet for longer is taken as stopped.
    bool in_collective = false;
    std::uint64_t stuck_in = 0;  ///< The collective that stands still, counted from 1, or 0.
  };

  /// Names the likeliest cause of the job's end, or returns nothing.
  std::string blame(const Symptoms& symptoms) const;

 private:
  struct Known : Heartbeats::Peer {
    double heard_at = 0;
  };

  std::vector<Known> known_;
  double now_ = 0;
};

}  // namespace overspill::detail
