#include <fmt/core.h>
#include <gloo/broadcast.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "offload/interrupt.h"
#include "overspill/error.h"
#include "src/comm/gloo.h"
#include "src/comm/gloo_context.h"

namespace overspill::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// Nearly every message fits the first round. Longer ones take a second.
struct Envelope {
  std::uint64_t length = 0;
  std::array<char, 1016> start{};
};

/// Numbers the engines that a rank builds, so that each has its own keys in the store.
std::string next_prefix(const World& world) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, int> built;
  const std::lock_guard lock(mutex);
  return fmt::format("overspill-{}-", built[{world.rank, world.size}]++);
}

/// Remembers what this rank put in the store, to take it out again.
class SelfCleaningStore final : public Rendezvous {
 public:
  explicit SelfCleaningStore(Rendezvous& store) : store_(store) {}
  SelfCleaningStore(const SelfCleaningStore&) = delete;
  SelfCleaningStore& operator=(const SelfCleaningStore&) = delete;
  ~SelfCleaningStore() override {
    for (const std::string& key : keys_) store_.forget(key);
  }

  void set(const std::string& key, const std::string& value) override {
    store_.set(keys_.emplace_back(key), value);
  }
  std::string get(const std::string& key, Milliseconds timeout) override {
    return store_.get(key, timeout);
  }

 private:
  Rendezvous& store_;
  std::vector<std::string> keys_;
};

/// Ends a wait in Gloo that stands still after an interrupt. See Note [Interrupted waits].
class WaitBreaker {
 public:
  /// While a `Cover` lives, an interrupt can break the waits on its context.
  class Cover {
   public:
    Cover(WaitBreaker& breaker, std::shared_ptr<gloo::Context> context) : breaker_(breaker) {
      const std::lock_guard lock(breaker.mutex_);
      breaker.context_ = std::move(context);
      breaker.watch_ = {};
    }
    Cover(const Cover&) = delete;
    Cover& operator=(const Cover&) = delete;
    ~Cover() {
      const std::lock_guard lock(breaker_.mutex_);
      breaker_.context_.reset();
    }

   private:
    WaitBreaker& breaker_;
  };

  /// Call it after a wait has failed. It throws if an interrupt was the cause.
  void throw_if_it_broke_the_wait() const {
    if (broke_) throw offload::interrupted_waiting_for("another rank");
  }

 private:
  void poll(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      tick_.wait_for(lock, stop, offload::InterruptWatch::kPollInterval, [] { return false; });
      if (!context_ || !watch_.gives_up()) continue;
      broke_ = true;
      // Gloo cannot cancel a wait. But one that times out fails every other on its context.
      try {
        char never = 0;
        const auto buffer = context_->createUnboundBuffer(&never, sizeof never);
        buffer->waitRecv(Milliseconds(1));
      } catch (const std::exception&) {
        return;
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable_any tick_;
  std::shared_ptr<gloo::Context> context_;
  offload::InterruptWatch watch_;

  std::atomic<bool> broke_ = false;
  std::jthread thread_{[this](const std::stop_token& stop) { poll(stop); }};
};

class GlooControl final : public Control {
 public:
  GlooControl(const World& world, Milliseconds timeout)
      : rank_(world.rank), size_(world.size), timeout_(timeout) {
    SelfCleaningStore store(*world.rendezvous);
    const Milliseconds start_up = start_up_timeout(timeout);
    context_ = connect_gloo(rank_, size_, store, next_prefix(world), start_up);
    exchange_within("", start_up);
    context_->setTimeout(timeout);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> exchange(const std::string& message) override {
    return exchange_within(message, timeout_);
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    if (bytes.empty()) return;
    require_open();
    const WaitBreaker::Cover cover(breaker_, context_);
    try {
      gloo::BroadcastOptions options(context_);
      options.setOutput(reinterpret_cast<char*>(bytes.data()), bytes.size());
      options.setRoot(root);
      gloo::broadcast(options);
    } catch (const std::exception& error) {
      context_.reset();
      breaker_.throw_if_it_broke_the_wait();
      throw RankError(fmt::format("A rank was lost during a broadcast: {}.", gloo_cause(error)));
    }
  }

  std::vector<std::string> part(const std::string& message,
                                Milliseconds patience) noexcept override {
    std::vector<std::string> heard;
    try {
      heard =
          exchange_within(message.substr(0, Envelope{}.start.size()), std::min(patience, timeout_));
    } catch (const std::exception&) {
      // Those that did not hear it find the connection closed.
    }
    context_.reset();
    return heard;
  }

 private:
  void require_open() const {
    if (!context_) throw RankError("The connection to the other ranks is closed.");
  }

  std::vector<std::string> exchange_within(std::string message, Milliseconds patience) {
    require_open();
    std::vector<Envelope> envelopes(size_);
    envelopes[rank_].length = message.size();
    message.copy(envelopes[rank_].start.data(), envelopes[rank_].start.size());
    std::vector<std::span<char>> places;
    places.reserve(envelopes.size());
    for (Envelope& envelope : envelopes) {
      places.emplace_back(reinterpret_cast<char*>(&envelope), sizeof envelope);
    }
    swap_with_all(places, patience);

    std::vector<std::string> messages(size_);
    bool any_long = false;
    for (int rank = 0; rank < size_; ++rank) {
      const Envelope& envelope = envelopes[rank];
      messages[rank].assign(envelope.start.data(),
                            std::min(envelope.length, envelope.start.size()));
      messages[rank].resize(envelope.length);
      any_long = any_long || envelope.length > envelope.start.size();
    }
    messages[rank_] = std::move(message);
    if (any_long) {
      std::copy(messages.begin(), messages.end(), places.begin());
      swap_with_all(places, patience);
    }
    return messages;
  }

  /// Sends this rank's place to each peer and fills theirs. Unlike a ring, this takes one hop and
  /// can tell which rank is missing.
  void swap_with_all(const std::vector<std::span<char>>& places, Milliseconds patience) {
    const WaitBreaker::Cover cover(breaker_, context_);
    const Clock::time_point deadline = Clock::now() + patience;
    const auto left = [&] {
      return std::max(std::chrono::ceil<Milliseconds>(deadline - Clock::now()), Milliseconds(1));
    };
    using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;
    std::vector<Buffer> incoming(size_);
    std::vector<Buffer> outgoing(size_);
    std::string failure;
    // Goes on past a lost rank, so that the rest still finish this round and name the same one.
    const auto with_each_peer = [&](const auto& action) {
      for (int peer = 0; peer < size_; ++peer) {
        try {
          if (peer != rank_) action(peer);
        } catch (const std::exception& error) {
          if (failure.empty()) failure = describe_loss(peer, error, Clock::now() >= deadline);
        }
      }
    };
    const std::uint64_t slot = ++round_;
    with_each_peer([&](int peer) {
      Buffer in = context_->createUnboundBuffer(places[peer].data(), places[peer].size());
      Buffer out = context_->createUnboundBuffer(places[rank_].data(), places[rank_].size());
      in->recv(peer, slot);
      out->send(peer, slot);
      incoming[peer] = std::move(in);
      outgoing[peer] = std::move(out);
    });
    with_each_peer([&](int peer) {
      if (!incoming[peer]) return;
      incoming[peer]->waitRecv(left());
      outgoing[peer]->waitSend(left());
    });
    if (failure.empty()) return;
    incoming.clear();
    outgoing.clear();
    context_.reset();
    breaker_.throw_if_it_broke_the_wait();
    throw RankError(failure);
  }

  std::string describe_loss(int peer, const std::exception& error, bool timed_out) const {
    if (!timed_out) {
      return fmt::format("Rank {} has died or left the job ({}). Its own output says why.", peer,
                         gloo_cause(error));
    }
    return fmt::format(
        "Rank {} has not answered for {:g} s. It is stopped, or waits in a call that rank {} did "
        "not make. If it is only slow, raise timeout.",
        peer, std::chrono::duration<double>(timeout_).count(), rank_);
  }

  int rank_;
  int size_;
  Milliseconds timeout_;
  std::shared_ptr<gloo::Context> context_;
  std::uint64_t round_ = 0;
  WaitBreaker breaker_;
};

}  // namespace

std::unique_ptr<Control> make_gloo_control(const World& world, Milliseconds timeout) {
  return std::make_unique<GlooControl>(world, timeout);
}

}  // namespace overspill::detail
