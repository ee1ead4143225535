#include "src/comm/peers.h"

#include <fmt/core.h>

#include <algorithm>

namespace overspill::detail {

using State = Pulse::State;

void Peers::update(const std::vector<Heartbeats::Peer>& latest, double now) {
  now_ = now;
  known_.resize(latest.size(), {{}, now});
  for (std::size_t i = 0; i < latest.size(); ++i) {
    known_[i] = {latest[i], latest[i].beats == known_[i].beats ? known_[i].heard_at : now};
  }
}

bool Peers::any_failed() const {
  return std::any_of(known_.begin(), known_.end(), [](const Known& peer) {
    return peer.pulse.state == State::Failed || peer.pulse.state == State::FailedWithPeer;
  });
}

bool Peers::any_disconnected() const {
  return std::any_of(known_.begin(), known_.end(),
                     [](const Known& peer) { return !peer.connected; });
}

double Peers::longest_silence() const {
  double longest = 0;
  for (const Known& peer : known_) {
    if (peer.pulse.state == State::Working) longest = std::max(longest, now_ - peer.heard_at);
  }
  return longest;
}

std::string Peers::blame(const Symptoms& symptoms) const {
  const auto first = [&](const auto& is_suspect) -> const Known* {
    const auto found = std::find_if(known_.begin(), known_.end(), is_suspect);
    return found == known_.end() ? nullptr : &*found;
  };
  const auto working = [](const Known& peer) { return peer.pulse.state == State::Working; };
  const auto gone = [](const Known& peer) {
    return fmt::format("Rank {} has died or left the job. Its own output says why.", peer.rank);
  };
  if (const Known* peer = first([](auto& p) { return p.pulse.state == State::Failed; })) {
    return fmt::format("Rank {} failed: {}", peer->rank, peer->pulse.cause);
  }
  if (const Known* peer = first([&](auto& p) { return working(p) && !p.connected; })) {
    return gone(*peer);
  }
  if (const Known* peer = first(
          [&](auto& p) { return working(p) && now_ - p.heard_at > symptoms.suspect_silence; })) {
    return fmt::format(
        "Rank {} has not answered for {:.0f} s. Its process is stopped or frozen, or its machine "
        "cannot be reached.",
        peer->rank, now_ - peer->heard_at);
  }
  if (symptoms.in_collective) {
    if (const Known* peer = first([](auto& p) { return p.pulse.state == State::Left; })) {
      return gone(*peer);
    }
  }
  if (const Known* peer = first([](auto& p) { return !p.pulse.cause.empty(); })) {
    return peer->pulse.cause;
  }
  if (const Known* peer =
          first([&](auto& p) { return p.pulse.collectives_started < symptoms.stuck_in; })) {
    return fmt::format(
        "Rank {} has not started a collective that the others wait in, so its device or its "
        "trainer is stuck. If it is only slow, raise timeout.",
        peer->rank);
  }
  return {};
}

}  // namespace overspill::detail
