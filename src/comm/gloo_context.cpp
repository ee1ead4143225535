#include "src/comm/gloo_context.h"

#include <fmt/core.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <map>

#include "nvme/wake_promptly.h"
#include "offload/interrupt.h"
#include "offload/machine.h"
#include "overspill/error.h"

namespace overspill::detail {
namespace {

class StoreAdapter final : public gloo::rendezvous::Store {
 public:
  StoreAdapter(Rendezvous& rendezvous, std::string prefix, std::chrono::milliseconds timeout)
      : rendezvous_(rendezvous), prefix_(std::move(prefix)), timeout_(timeout) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.set(prefix_ + key, {data.begin(), data.end()});
  }

  std::vector<char> get(const std::string& key) override {
    const std::string value = rendezvous_.get(prefix_ + key, timeout_);
    return {value.begin(), value.end()};
  }

  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Rendezvous& rendezvous_;
  std::string prefix_;
  std::chrono::milliseconds timeout_;
};

/// Finds the other ranks through the control channel. Gloo has each rank set its keys in step,
/// with its rank at the end of each name.
class ControlRendezvous final : public Rendezvous {
 public:
  explicit ControlRendezvous(Control& control) : control_(control) {}

  void set(const std::string& key, const std::string& value) override {
    const std::vector<std::string> keys = control_.exchange(key);
    const std::vector<std::string> values = control_.exchange(value);
    for (std::size_t i = 0; i < keys.size(); ++i) known_[keys[i]] = values[i];
  }

  std::string get(const std::string& key, std::chrono::milliseconds) override {
    return known_.at(key);
  }

 private:
  Control& control_;
  std::map<std::string, std::string> known_;
};

/// Listens where PyTorch would: on GLOO_SOCKET_IFNAME, or else at this host's name.
std::shared_ptr<gloo::transport::Device> open_transport() {
  gloo::transport::tcp::attr where;
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != 0) {
    const std::string_view list = names;
    where.iface = list.substr(0, list.find(','));
    return gloo::transport::tcp::CreateDevice(where);
  }
  try {
    return gloo::transport::tcp::CreateDevice(where);
  } catch (const std::exception&) {
    // The name does not resolve, as in many containers. That is fine for ranks on one machine.
    return gloo::transport::tcp::CreateDevice("localhost");
  }
}

/// Gloo's thread inherits the scheduling policy of the thread that opens the transport.
///
/// It spins while another thread holds a connection's lock, so preempting that thread costs a whole
/// time slice. On a few cores that happens often, and SCHED_BATCH prevents it. On many cores it is
/// rare, and SCHED_BATCH would instead leave every message waiting behind Adam's workers.
std::shared_ptr<gloo::transport::Device> open_scheduled_transport() {
  const auto open = [] {
    constexpr std::size_t kManyCores = 8;
    const sched_param priority{};
    if (offload::allowed_cores().size() >= kManyCores) {
      nvme::wake_promptly();
    } else if (sched_getscheduler(0) == SCHED_OTHER) {
      sched_setscheduler(0, SCHED_BATCH, &priority);
    }
    return open_transport();
  };
  return std::async(std::launch::async, open).get();
}

/// Gloo writes to its sockets without MSG_NOSIGNAL, so a lost rank would kill the others with
/// SIGPIPE and no message. This installs a handler, since child programs would inherit SIG_IGN.
void survive_broken_pipes() {
  struct sigaction action {};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

}  // namespace

std::string gloo_cause(const std::exception& error) {
  const std::string_view what = error.what();
  const std::size_t end = what.starts_with('[') ? what.find("] ") : std::string_view::npos;
  return std::string(end == std::string_view::npos ? what : what.substr(end + 2));
}

std::shared_ptr<gloo::Context> connect_gloo(int rank, int size, Rendezvous& rendezvous,
                                            const std::string& prefix,
                                            std::chrono::milliseconds timeout) {
  survive_broken_pipes();
  const offload::InterruptWatch watch;
  try {
    // Gloo's own wait for a connection cannot be interrupted, so it starts once all ranks are here.
    rendezvous.set(fmt::format("{}here-{}", prefix, rank), "yes");
    for (int other = 0; other < size; ++other) {
      rendezvous.get(fmt::format("{}here-{}", prefix, other), timeout);
    }
    StoreAdapter store(rendezvous, prefix, timeout);
    auto transport = open_scheduled_transport();
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
    context->setTimeout(timeout);
    context->connectFullMesh(store, transport);
    return context;
  } catch (const std::exception& error) {
    if (watch.interrupted()) throw;
    throw RankError(fmt::format(
        "Rank {} cannot reach the other ranks of {}: {}. Check that all have started. Between "
        "machines, name the network interface in GLOO_SOCKET_IFNAME.",
        rank, size, gloo_cause(error)));
  }
}

std::shared_ptr<gloo::Context> connect_gloo(Control& control, std::chrono::milliseconds timeout) {
  ControlRendezvous rendezvous(control);
  return connect_gloo(control.rank(), control.size(), rendezvous, "", timeout);
}

}  // namespace overspill::detail
