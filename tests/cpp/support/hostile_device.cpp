#include "tests/cpp/support/hostile_device.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace overspill::test {
namespace {

using offload::EventPtr;

constexpr int kNanByte = 0xff;

struct Queue;

/// Reached when its queue has done this many items.
struct Point {
  std::shared_ptr<Queue> queue;
  std::uint64_t items = 0;

  bool reached() const;
};

struct Item {
  std::function<void(void*)> work;
  Point after;
};

struct Queue : std::enable_shared_from_this<Queue> {
  std::deque<Item> items;
  std::uint64_t pushed = 0;
  std::uint64_t done = 0;
};

bool Point::reached() const {
  return !queue || queue->done >= items;
}

class Runner {
 public:
  explicit Runner(unsigned seed)
      : random_(seed), thread_([this](const auto& stop) { serve(stop); }) {}

  void push(Queue& queue, Item item) {
    const std::lock_guard lock(mutex_);
    queue.items.push_back(std::move(item));
    ++queue.pushed;
    ++calls_;
  }

  Point end_of(Queue& queue) {
    const std::lock_guard lock(mutex_);
    return {queue.shared_from_this(), queue.pushed};
  }

  std::exception_ptr await(const Point& point) {
    std::unique_lock lock(mutex_);
    awaited_.push_back(point);
    changed_.notify_all();
    changed_.wait(lock, [&] { return point.reached(); });
    return failure_;
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto wanted = [&] {
      std::erase_if(awaited_, [](const Point& point) { return point.reached(); });
      return !awaited_.empty();
    };
    while (changed_.wait(lock, stop, wanted)) {
      // Lets the host run as far ahead as it can.
      for (std::uint64_t seen = calls_ + 1; seen != calls_;) {
        seen = calls_;
        changed_.wait_for(lock, std::chrono::microseconds(20), [] { return false; });
      }
      reach(lock, Point(awaited_[random_() % awaited_.size()]));
      changed_.notify_all();
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion)
  void reach(std::unique_lock<std::mutex>& lock, const Point& point) {
    for (; !point.reached(); ++point.queue->done) {
      const Item item = std::move(point.queue->items.front());
      point.queue->items.pop_front();
      reach(lock, item.after);
      if (!item.work || failure_) continue;
      std::exception_ptr failure;
      changed_.notify_all();  // The work may be a collective, and block.
      lock.unlock();
      try {
        item.work(nullptr);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      failure_ = failure;
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Point> awaited_;
  std::uint64_t calls_ = 0;
  std::mt19937 random_;
  std::exception_ptr failure_;

  std::jthread thread_;
};

struct HostileEvent final : offload::Event {
  HostileEvent(Runner& runner, Point point) : runner(runner), point(std::move(point)) {}

  void synchronize() override {
    if (const std::exception_ptr failure = runner.await(point)) std::rethrow_exception(failure);
  }

  Runner& runner;
  Point point;
};

class HostileDevice final : public offload::Device {
 public:
  explicit HostileDevice(unsigned seed) : runner_(seed) {}

  offload::DeviceInfo info() override { return {"cpu", "", -1, 0, 0, true}; }

  std::span<std::byte> allocate(std::size_t bytes) override {
    auto* start = static_cast<std::byte*>(operator new(bytes, kAlignment));
    std::memset(start, kNanByte, bytes);
    return {start, bytes};
  }
  void deallocate(std::span<std::byte> memory) noexcept override {
    operator delete(memory.data(), kAlignment);
  }
  void pin(std::span<std::byte>, const Progress&) override {}
  void unpin(std::span<std::byte>) noexcept override {}

  Stream create_stream() override { return {new std::shared_ptr(std::make_shared<Queue>())}; }
  void destroy_stream(Stream stream) noexcept override {
    runner_.await(runner_.end_of(queue(stream)));
    delete static_cast<std::shared_ptr<Queue>*>(stream.handle);
  }
  bool is_immediate(Stream stream) const override { return stream.handle == nullptr; }

  EventPtr record(Stream stream) override {
    return std::make_shared<HostileEvent>(runner_, runner_.end_of(queue(stream)));
  }
  void wait(Stream stream, const EventPtr& event) override {
    runner_.push(queue(stream), {nullptr, static_cast<HostileEvent&>(*event).point});
  }
  void copy(Stream stream, offload::CopyKind, void* to, const void* from,
            std::size_t bytes) override {
    launch(stream, "copy", [=](void*) { std::memcpy(to, from, bytes); });
  }
  void launch(Stream stream, const char*, std::function<void(void*)> work) override {
    if (is_immediate(stream)) return work(nullptr);
    runner_.push(queue(stream), {std::move(work), {}});
  }
  void pause(Stream, std::chrono::microseconds) override {}
  void discard(Stream stream, std::span<std::byte> memory) override {
    launch(stream, "discard", [=](void*) { std::memset(memory.data(), kNanByte, memory.size()); });
  }

 private:
  static constexpr std::align_val_t kAlignment{4096};

  static Queue& queue(Stream stream) {
    return **static_cast<std::shared_ptr<Queue>*>(stream.handle);
  }

  Runner runner_;
};

}  // namespace

std::shared_ptr<offload::Device> make_hostile_device(unsigned seed) {
  return std::make_shared<HostileDevice>(seed);
}

}  // namespace overspill::test
