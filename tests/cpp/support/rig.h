#pragma once

// The hardware that a test runs on.

#include <gtest/gtest.h>

#include <filesystem>
#include <thread>

#include "offload/host_pool.h"
#include "overspill/overspill.h"
#include "src/engine/backends.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace overspill::test {

/// `Gpu` is a real one, or the stand-in, depending on what the program is linked with.
enum class Kind : std::uint8_t { Cpu, Hostile, Gpu };

inline const auto kEveryKind = testing::Values(Kind::Cpu, Kind::Hostile, Kind::Gpu);

std::string kind_name(const testing::TestParamInfo<Kind>& info);

std::shared_ptr<offload::Device> open_device(Kind kind, int rank = 0, unsigned seed = 0);

/// Why that many ranks cannot each have a device of this kind, or nothing.
std::string why_unavailable(Kind kind, int ranks = 1);

#define SKIP_UNLESS_AVAILABLE(kind, ranks) \
  if (const std::string why = why_unavailable(kind, ranks); !why.empty()) GTEST_SKIP() << why

/// Runs host code in a stream's order.
void run_in_stream(offload::Device& device, Stream stream, std::function<void()> work);

/// Host memory that copies may touch.
class Pinned {
 public:
  Pinned(offload::Device& device, std::size_t bytes) : device_(device), pool_(bytes + 1) {
    device.pin(pool_.memory(), {});
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { device_.unpin(pool_.memory()); }

  template <typename T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(pool_.memory().data());
  }

 private:
  offload::Device& device_;
  offload::HostPool pool_;
};

/// Device memory that a test fills and reads with blocking copies.
class OnDevice {
 public:
  template <typename T>
  OnDevice(offload::Device& device, Stream stream, const std::vector<T>& values)
      : OnDevice(device, stream, std::as_bytes(std::span(values))) {}
  OnDevice(offload::Device& device, Stream stream, std::span<const std::byte> bytes);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { device_.deallocate(memory_); }

  template <typename T = void>
  T* data() const {
    return reinterpret_cast<T*>(memory_.data());
  }

  template <typename T>
  std::vector<T> read() {
    download();
    return {mirror_.data<T>(), mirror_.data<T>() + memory_.size() / sizeof(T)};
  }

 private:
  void download();

  offload::Device& device_;
  Stream stream_;
  Pinned mirror_;
  std::span<std::byte> memory_;
};

/// A new directory under the working one, since /tmp is often RAM.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// What a drive that never answers may still write to is left allocated, on purpose.
struct LeaksAreExpected {
#ifdef __SANITIZE_ADDRESS__
  __lsan::ScopedDisabler disabler;
#endif
};

/// Interrupts again and again, since a test cannot tell when a call has begun.
class KeepsInterrupting {
  std::jthread thread_{[](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      interrupt();
    }
  }};
};

/// Runs each rank on a thread. Returns what each threw, or an empty text.
std::vector<std::string> try_on_ranks(int ranks, const std::function<void(const World&)>& body);

/// The same, where an exception fails the test.
void on_ranks(int ranks, const std::function<void(const World&)>& body);

/// Passes if the call throws an `E` whose message has all of the phrases.
template <typename E>
testing::AssertionResult throws(const std::function<void()>& call,
                                std::initializer_list<std::string> phrases = {}) {
  try {
    call();
  } catch (const E& error) {
    for (const std::string& phrase : phrases) {
      if (std::string(error.what()).find(phrase) != std::string::npos) continue;
      return testing::AssertionFailure() << "no '" << phrase << "' in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace overspill::test
