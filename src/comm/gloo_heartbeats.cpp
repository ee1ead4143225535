#include <gloo/transport/unbound_buffer.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "src/comm/gloo.h"
#include "src/comm/gloo_context.h"

namespace overspill::detail {
namespace {

constexpr std::chrono::milliseconds kBeatInterval{100};
constexpr std::chrono::seconds kFlushPatience{1};

/// A wait that timed out would close every connection. The watchdog judges silence instead.
constexpr std::chrono::hours kNoDeadline{24 * 365};

struct Beat {
  Pulse::State state = Pulse::State::Working;
  std::uint64_t collectives_started = 0;
  std::array<char, 1008> cause{};
};

/// Says `Left` for the engines that are still open when a program exits.
class Farewells {
 public:
  static Farewells& get() {
    static auto& only = *new Farewells;  // Engines with static lifetime may end after the handler.
    return only;
  }

  void add(Heartbeats* heartbeats) {
    const std::lock_guard lock(mutex_);
    if (owner_.exchange(getpid()) != getpid()) open_.clear();  // Those are a forked parent's.
    open_.insert(heartbeats);
  }

  void remove(Heartbeats* heartbeats) {
    const std::lock_guard lock(mutex_);
    open_.erase(heartbeats);
  }

 private:
  Farewells() {
    std::atexit([] { get().say(); });
  }

  void say() {
    if (owner_ != getpid()) return;
    const std::lock_guard lock(mutex_);
    for (Heartbeats* heartbeats : open_) {
      heartbeats->set_ending(Pulse::State::Left, "");
      heartbeats->flush();
    }
  }

  std::atomic<pid_t> owner_ = 0;
  std::mutex mutex_;
  std::set<Heartbeats*> open_;
};

/// Each peer has a thread, so one that has stopped holds up no other.
class GlooHeartbeats final : public Heartbeats {
 public:
  GlooHeartbeats(Control& control, std::chrono::milliseconds timeout)
      : context_(connect_gloo(control, timeout)) {
    for (int rank = 0; rank < control.size(); ++rank) {
      if (rank == control.rank()) continue;
      Link& link = links_.emplace_back();
      link.peer.rank = rank;
      link.incoming = context_->createUnboundBuffer(&link.received, sizeof(Beat));
      link.outgoing = context_->createUnboundBuffer(&link.sent, sizeof(Beat));
    }
    for (Link& link : links_) {
      threads_.emplace_back([this, &link](const std::stop_token& stop) { serve(link, stop); });
    }
    Farewells::get().add(this);
  }

  ~GlooHeartbeats() override {
    Farewells::get().remove(this);
    threads_.clear();
    context_->closeConnections();  // Before the buffers that Gloo's thread may write to.
  }

  void set_collectives_started(std::uint64_t count) override {
    const std::lock_guard lock(mutex_);
    mine_.collectives_started = count;
  }

  void set_ending(Pulse::State state, const std::string& cause) override {
    const std::lock_guard lock(mutex_);
    if (mine_.state != Pulse::State::Working) return;
    mine_.state = state;
    cause.copy(mine_.cause.data(), mine_.cause.size() - 1);
    changed_.notify_all();
  }

  void flush() override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFlushPatience, [&] {
      return std::all_of(links_.begin(), links_.end(), [&](const Link& link) {
        return !link.peer.connected || link.acknowledged == mine_.state;
      });
    });
  }

  std::vector<Peer> peers() override {
    const std::lock_guard lock(mutex_);
    std::vector<Peer> peers;
    peers.reserve(links_.size());
    for (const Link& link : links_) peers.push_back(link.peer);
    return peers;
  }

 private:
  struct Link {
    Peer peer;
    Pulse::State acknowledged = Pulse::State::Working;

    // Only this link's thread uses these.
    Beat received;
    Beat sent;
    std::unique_ptr<gloo::transport::UnboundBuffer> incoming;
    std::unique_ptr<gloo::transport::UnboundBuffer> outgoing;
  };

  void serve(Link& link, const std::stop_token& stop) {
    const std::stop_callback interrupt(stop, [&] {
      link.incoming->abortWaitRecv();
      link.outgoing->abortWaitSend();
    });
    try {
      while (!stop.stop_requested()) swap_beats(link, stop);
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex_);
      link.peer.connected = false;
      changed_.notify_all();
    }
  }

  void swap_beats(Link& link, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const Pulse::State said_before = std::exchange(link.sent, mine_).state;
    lock.unlock();
    link.incoming->recv(link.peer.rank, 0);
    link.outgoing->send(link.peer.rank, 0);
    if (!link.incoming->waitRecv(kNoDeadline) || !link.outgoing->waitSend(kNoDeadline)) return;

    lock.lock();
    Beat& beat = link.received;
    beat.cause.back() = 0;
    const bool news = beat.state != link.peer.pulse.state;
    link.peer.pulse = {beat.state, beat.collectives_started, beat.cause.data()};
    ++link.peer.beats;
    link.acknowledged = said_before;  // The peer sends a beat only after it has read our last.
    changed_.notify_all();
    if (news) return;
    changed_.wait_for(lock, stop, kBeatInterval, [&] { return link.acknowledged != mine_.state; });
  }

  std::shared_ptr<gloo::Context> context_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  Beat mine_;
  std::deque<Link> links_;

  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Heartbeats> make_gloo_heartbeats(Control& control,
                                                 std::chrono::milliseconds timeout) {
  return std::make_unique<GlooHeartbeats>(control, timeout);
}

}  // namespace overspill::detail
