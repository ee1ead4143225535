#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "overspill/config.h"
#include "overspill/stream.h"

namespace overspill::offload {

/// A point in a stream. It is recorded once, so it can never mean older or newer work.
class Event {
 public:
  virtual ~Event() = default;

  /// Blocks until the work before that point is done. Throws if the device has failed.
  virtual void synchronize() = 0;
};

using EventPtr = std::shared_ptr<Event>;

enum class CopyKind : std::uint8_t { Up, Down, WithinDevice };

struct DeviceInfo {
  std::string name;      ///< As PyTorch spells it.
  std::string identity;  ///< The same for two ranks only if they share a GPU. Empty for the CPU.
  int numa_node = -1;    ///< Unknown if negative.
  std::uint64_t total_bytes = 0;
  std::uint64_t free_bytes = 0;
  bool uses_host_memory = false;
  int generation = 0;  ///< The major number of a GPU's compute capability.
  int revision = 0;    ///< Its minor number.
};

/// A GPU, or something that behaves like one. Any thread may call any function. Work on a stream
/// runs in order, later, and has no order with other streams but through events.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceInfo info() = 0;

  /// The contents are undefined. Finish all work on the memory before giving it back.
  virtual std::span<std::byte> allocate(std::size_t bytes) = 0;
  virtual void deallocate(std::span<std::byte> memory) noexcept = 0;

  /// Copies may only touch host memory that is pinned. Give whole pages. `progress` may be empty.
  virtual void pin(std::span<std::byte> memory, const Progress& progress) = 0;
  virtual void unpin(std::span<std::byte> memory) noexcept = 0;

  virtual Stream create_stream() = 0;
  /// Waits for the stream's work.
  virtual void destroy_stream(Stream stream) noexcept = 0;

  /// True if the stream stands for the calling thread, whose work is done once it is asked for.
  /// Such a stream can `launch`, and nothing else.
  virtual bool is_immediate(Stream stream) const = 0;

  /// True while the stream's work goes into a CUDA graph, and does not run.
  virtual bool is_capturing(Stream /*stream*/) { return false; }

  virtual EventPtr record(Stream stream) = 0;
  virtual void wait(Stream stream, const EventPtr& event) = 0;
  virtual void copy(Stream stream, CopyKind kind, void* to, const void* from,
                    std::size_t bytes) = 0;

  /// Puts `work` in the stream's order. A GPU calls it at once with the native stream, on which
  /// it queues kernels. The CPU calls it when its turn comes, so it must own what it captures.
  virtual void launch(Stream stream, const char* label, std::function<void(void*)> work) = 0;

  /// Holds the stream up, to make a missing wait show.
  virtual void pause(Stream stream, std::chrono::microseconds duration) = 0;

  /// Says that the memory's contents are dead from this point in the stream on.
  virtual void discard(Stream /*stream*/, std::span<std::byte> /*memory*/) {}
};

/// A stream that is finished and destroyed with its owner.
class OwnedStream {
 public:
  explicit OwnedStream(Device& device) : device_(device), stream_(device.create_stream()) {}
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { device_.destroy_stream(stream_); }

  Stream get() const { return stream_; }

 private:
  Device& device_;
  Stream stream_;
};

}  // namespace overspill::offload
