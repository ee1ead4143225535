#pragma once

#include <cstdint>
#include <functional>

#include "src/comm/control.h"

namespace overspill::detail {

/// What a rank is waiting to do, most pressing first.
enum class Call : std::uint8_t {
  Failed,
  Gather,      ///< Needs the other shards of a unit.
  EndForward,  ///< Waits until no rank needs a gather.
  Reduce,      ///< Has a gradient for a unit. The others add zeros.
  Vote,        ///< Would reduce a replicated gradient early, if all others would too.
  Meet,        ///< A call that all ranks must make together.
};

struct Request {
  Call call = Call::Meet;
  std::uint32_t unit = 0;
  bool last = false;    ///< Done with the unit for this step; or failed through its own fault.
  std::string label;    ///< Names a meeting, and must match.
  std::string payload;  ///< May differ.

  bool same_as(const Request& other) const {
    return call == other.call && unit == other.unit && label == other.label;
  }
};

using Requests = std::vector<Request>;

Request request_for(Call call, std::size_t unit, bool last = false, std::string payload = {});

/// The payloads of the ranks that made this request.
std::vector<std::string> payloads_for(const Request& request, const Requests& all);

/// Note [Ranks that diverge]
/// Units often have the same size, so gathering different ones on two ranks would succeed and mix
/// their weights. Before each collective, all ranks therefore exchange their requests. They pick
/// one by a fixed rule, and ranks that asked for something else take part in it and then ask again.
/// Ranks may thus run different units, or the same ones a different number of times. The only error
/// is that ranks are at different barriers (`meet`). Reductions wait for forward passes to end, so
/// that no rank is handed a gradient that its own `zero_grad` would then drop.
class Agreement {
 public:
  using Server = std::function<void(const Request& chosen, const Requests& all)>;

  /// A job of one rank has no control channel.
  explicit Agreement(Control* control) : control_(control) {}

  void set_server(Server server) { server_ = std::move(server); }

  /// Serves other ranks until it is this request's turn. Returns what each rank asked then.
  Requests request(const Request& mine);

  /// A barrier that serves other ranks while it waits. All ranks must give the same label. Returns
  /// each rank's payload.
  std::vector<std::string> meet(std::string label, std::string payload = {});

  /// Tells the others why this rank is leaving, and hangs up. `knock_on` says that the cause is
  /// some other rank. Returns the first cause that a rank gave as its own, if one was heard.
  std::string announce_failure(const std::string& cause, bool knock_on = false) noexcept;

  double seconds_waited() const { return seconds_waited_; }

 private:
  Requests exchange(const Request& mine);

  Control* control_;
  Server server_;
  std::uint64_t sequence_ = 0;
  double seconds_waited_ = 0;
};

/// Carries flags in a payload.
std::string pack_flags(const std::vector<bool>& flags);

/// The flags that any of the payloads has set.
std::vector<bool> unite_flags(std::span<const std::string> payloads, std::size_t count);

}  // namespace overspill::detail
