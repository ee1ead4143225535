#include "offload/cpu/cpu_device.h"

#include <fmt/core.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "kernels/host/simd.h"
#include "nvme/wake_promptly.h"
#include "offload/host_pool.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::offload {
namespace {

class CpuEvent final : public Event {
 public:
  void synchronize() override {
    std::unique_lock lock(mutex_);
    reached_changed_.wait(lock, [this] { return reached_; });
    if (failure_) std::rethrow_exception(failure_);
  }

  void reach(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    reached_ = true;
    failure_ = std::move(failure);
    reached_changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable reached_changed_;
  bool reached_ = false;
  std::exception_ptr failure_;
};

class CpuStream {
 public:
  CpuStream() : thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    wake_.notify_one();
  }

 private:
  void serve(const std::stop_token& stop) {
    nvme::wake_promptly();
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::function<void()>> tasks_;

  std::jthread thread_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::uint64_t capacity) : capacity_(capacity) {}

  DeviceInfo info() override {
    const std::lock_guard lock(mutex_);
    return {"cpu", "", -1, capacity_, capacity_ - used_, true};
  }

  std::span<std::byte> allocate(std::size_t bytes) override {
    if (bytes == 0) return {};
    const std::lock_guard lock(mutex_);
    if (bytes > capacity_ - used_) {
      throw CapacityError(fmt::format("The CPU device has {} free, and {} were asked for.",
                                      format_size(capacity_ - used_), format_size(bytes)));
    }
    auto pool = std::make_unique<HostPool>(bytes);
    const std::span<std::byte> memory = pool->memory().first(bytes);
    pools_[memory.data()] = std::move(pool);
    used_ += bytes;
    return memory;
  }

  void deallocate(std::span<std::byte> memory) noexcept override {
    const std::lock_guard lock(mutex_);
    if (pools_.erase(memory.data()) > 0) used_ -= memory.size();
  }

  void pin(std::span<std::byte>, const Progress&) override {}
  void unpin(std::span<std::byte>) noexcept override {}

  Stream create_stream() override { return {new CpuStream}; }
  void destroy_stream(Stream stream) noexcept override { delete &queue(stream); }
  bool is_immediate(Stream stream) const override { return stream.handle == nullptr; }

  EventPtr record(Stream stream) override {
    auto event = std::make_shared<CpuEvent>();
    queue(stream).push([this, event] { event->reach(failure()); });
    return event;
  }

  void wait(Stream stream, const EventPtr& event) override {
    launch(stream, "wait", [event](void*) { event->synchronize(); });
  }

  void copy(Stream stream, CopyKind, void* to, const void* from, std::size_t bytes) override {
    launch(stream, "copy", [=](void*) { kernels::simd::copy(to, from, bytes); });
  }

  void launch(Stream stream, const char*, std::function<void(void*)> work) override {
    if (is_immediate(stream)) return work(nullptr);
    queue(stream).push([this, work = std::move(work)] {
      try {
        if (!failure()) work(nullptr);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
    });
  }

  void pause(Stream stream, std::chrono::microseconds duration) override {
    launch(stream, "pause", [duration](void*) { std::this_thread::sleep_for(duration); });
  }

 private:
  static CpuStream& queue(Stream stream) { return *static_cast<CpuStream*>(stream.handle); }

  std::exception_ptr failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  const std::uint64_t capacity_;

  std::mutex mutex_;
  std::uint64_t used_ = 0;
  std::map<std::byte*, std::unique_ptr<HostPool>> pools_;
  std::exception_ptr failure_;
};

}  // namespace

std::shared_ptr<Device> make_cpu_device(std::uint64_t capacity) {
  return std::make_shared<CpuDevice>(capacity);
}

}  // namespace overspill::offload
