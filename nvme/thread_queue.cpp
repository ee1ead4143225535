#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "nvme/io_queue.h"
#include "nvme/wake_promptly.h"

namespace overspill::nvme {
namespace {

constexpr unsigned kMostThreads = 32;

std::int64_t perform(const IoRequest& request) {
  if (request.direction == Direction::Sync) return fsync(request.file) == 0 ? 0 : -errno;
  const auto offset = static_cast<off_t>(request.offset);
  const std::span<std::byte> buffer = request.buffer;
  const ssize_t moved = request.direction == Direction::Read
                            ? pread(request.file, buffer.data(), buffer.size(), offset)
                            : pwrite(request.file, buffer.data(), buffer.size(), offset);
  return moved < 0 ? -errno : moved;
}

class ThreadQueue final : public IoQueue {
 public:
  explicit ThreadQueue(unsigned depth) {
    for (unsigned i = 0; i < std::min(depth, kMostThreads); ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    }
  }

  void submit(IoRequest request) override {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(request));
    wake_.notify_one();
  }

  const char* name() const override { return "threads"; }

 private:
  void serve(const std::stop_token& stop) {
    wake_promptly();
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
      const IoRequest request = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      request.done(perform(request));
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<IoRequest> waiting_;

  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<IoQueue> make_thread_queue(unsigned depth) {
  return std::make_unique<ThreadQueue>(depth);
}

}  // namespace overspill::nvme
