#include <fmt/core.h>
#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "nvme/io_queue.h"
#include "nvme/wake_promptly.h"
#include "overspill/error.h"

namespace overspill::nvme {
namespace {

/// The kernel's limit for one buffer. More buffers are not worth it: before Linux 6.12, the time to
/// register them grows with the square of their huge pages, to minutes for tens of GiB.
constexpr std::size_t kRegistrationBytes = std::size_t{1} << 30;
constexpr std::uint64_t kDoorbell = ~std::uint64_t{0};

/// liburing maps rings with raw system calls, so only this shows ThreadSanitizer that a new ring
/// at an old one's address comes after it.
std::mutex ring_lifetimes;

[[noreturn]] void refuse(const std::string& cause) {
  throw IoError(
      fmt::format("io_uring is not available ({}). Docker's default seccomp profile and the sysctl "
                  "kernel.io_uring_disabled both deny it.",
                  cause));
}

/// One thread owns the ring for its whole life: rings have no locking, and the kernel cancels
/// the requests of a thread that exits.
class UringQueue final : public IoQueue {
 public:
  UringQueue(unsigned depth, std::span<std::byte> buffers) : in_flight_(depth) {
    for (unsigned i = 0; i < depth; ++i) free_.push_back(i);
    std::promise<void> started;
    std::future<void> outcome = started.get_future();
    owner_ = std::jthread([this, buffers, started = std::move(started)]() mutable {
      try {
        open(buffers);
      } catch (...) {
        started.set_exception(std::current_exception());
        return;
      }
      started.set_value();
      serve();
      const std::lock_guard lock(ring_lifetimes);
      io_uring_queue_exit(&ring_);
    });
    outcome.get();
  }

  ~UringQueue() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    eventfd_write(doorbell_, 1);
    owner_.join();
    close(doorbell_);
  }

  void submit(IoRequest request) override {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(request));
    // Only the first request wakes the ring's thread. For a later one, the doorbell has rung
    // already, or the ring is full and a completion will wake the thread.
    if (waiting_.size() == 1) eventfd_write(doorbell_, 1);
  }

  const char* name() const override { return "io_uring"; }

  bool registered() const { return !registered_.empty(); }

 private:
  void open(std::span<std::byte> buffers) {
    const auto entries = static_cast<unsigned>(in_flight_.size() + 1);
    const auto start = [&] {
      const std::lock_guard lock(ring_lifetimes);
      return io_uring_queue_init(entries, &ring_, 0);
    };
    if (const int error = start(); error < 0) {
      refuse(std::generic_category().message(-error));
    }
    io_uring_probe* probe = io_uring_get_probe_ring(&ring_);
    const bool can_read = probe != nullptr && io_uring_opcode_supported(probe, IORING_OP_READ) != 0;
    io_uring_free_probe(probe);
    doorbell_ = can_read ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (doorbell_ < 0) {
      io_uring_queue_exit(&ring_);
      refuse(can_read ? "no file descriptor is left" : "it needs Linux 5.6");
    }
    io_uring_ring_dontfork(&ring_);

    buffers = buffers.first(std::min(buffers.size(), kRegistrationBytes));
    const iovec whole{buffers.data(), buffers.size()};
    if (!buffers.empty() && io_uring_register_buffers(&ring_, &whole, 1) == 0)
      registered_ = buffers;
  }

  void serve() {
    wake_promptly();
    listen();
    while (admit()) {
      // After EINTR, EAGAIN or EBUSY, what was not taken stays in the ring for the next round.
      const int result = io_uring_submit_and_wait(&ring_, 1);
      if (result < 0 && result != -EINTR) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      reap();
    }
  }

  void listen() {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, doorbell_, POLLIN);
    entry->user_data = kDoorbell;
  }

  /// Moves waiting requests into the ring. Returns false when it is time to stop.
  bool admit() {
    const std::lock_guard lock(mutex_);
    while (!waiting_.empty() && !free_.empty()) {
      const unsigned place = free_.back();
      free_.pop_back();
      in_flight_[place] = std::move(waiting_.front());
      waiting_.pop_front();
      prepare(place);
    }
    return !stopping_ || free_.size() < in_flight_.size();
  }

  void prepare(unsigned place) {
    const IoRequest& request = in_flight_[place];
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);  // Never null: there is one for each place.
    if (request.direction == Direction::Sync) {
      io_uring_prep_fsync(entry, request.file, 0);
      entry->user_data = place;
      return;
    }
    const bool reads = request.direction == Direction::Read;
    const int plain = reads ? IORING_OP_READ : IORING_OP_WRITE;
    const int fixed = reads ? IORING_OP_READ_FIXED : IORING_OP_WRITE_FIXED;
    // Clamped, because the length has 32 bits. The caller sees a short transfer.
    const auto bytes = static_cast<unsigned>(std::min(request.buffer.size(), kRegistrationBytes));
    io_uring_prep_rw(is_registered(request.buffer) ? fixed : plain, entry, request.file,
                     request.buffer.data(), bytes, request.offset);
    entry->buf_index = 0;
    entry->user_data = place;
  }

  bool is_registered(std::span<std::byte> buffer) const {
    const auto at = reinterpret_cast<std::uintptr_t>(buffer.data()) -
                    reinterpret_cast<std::uintptr_t>(registered_.data());
    return !buffer.empty() && at < registered_.size() && buffer.size() <= registered_.size() - at;
  }

  void reap() {
    io_uring_cqe* completion = nullptr;
    while (io_uring_peek_cqe(&ring_, &completion) == 0) {
      const std::uint64_t place = completion->user_data;
      const int result = completion->res;
      io_uring_cqe_seen(&ring_, completion);
      if (place == kDoorbell) {
        eventfd_t rings = 0;
        eventfd_read(doorbell_, &rings);
        listen();
      } else {
        free_.push_back(static_cast<unsigned>(place));
        std::exchange(in_flight_[place].done, nullptr)(result);
      }
    }
  }

  std::mutex mutex_;
  std::deque<IoRequest> waiting_;
  bool stopping_ = false;

  // Only the thread that owns the ring uses these.
  io_uring ring_{};
  std::vector<IoRequest> in_flight_;
  std::vector<unsigned> free_;
  std::span<std::byte> registered_;

  int doorbell_ = -1;
  std::jthread owner_;
};

}  // namespace

std::unique_ptr<IoQueue> make_uring_queue(unsigned depth, std::span<std::byte> buffers,
                                          const WarningHandler& warn) {
  auto queue = std::make_unique<UringQueue>(depth, buffers);
  if (warn && !buffers.empty() && !queue->registered()) {
    warn(
        "The limit on locked memory keeps io_uring from registering its buffers, which costs a "
        "little CPU time. ulimit -l unlimited lifts it.");
  }
  return queue;
}

}  // namespace overspill::nvme
