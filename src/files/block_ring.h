#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "offload/tiers.h"

namespace overspill::detail {

/// An open file or directory. Errors are IoError, with the path.
class OpenFile {
 public:
  OpenFile(std::filesystem::path path, int flags);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }

  [[noreturn]] void fail(const char* verb, const std::string& cause) const;
  void check(const char* verb, int error) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// How checkpoints reach their drive.
struct FileIo {
  IoBackend backend = IoBackend::Auto;
  std::chrono::duration<double> timeout{Config{}.timeout};
  offload::QueueWrapper wrap_queue;
};

/// Buffers of one block each, whose transfers overlap and are waited for in order. The buffer that
/// was freed last is used first, since it is the likeliest to be in the caches.
class BlockRing {
 public:
  /// `bytes` is about how much will be moved, which a small job needs fewer buffers for. Spare
  /// buffers are made when they are first needed.
  BlockRing(const FileIo& io, std::uint64_t bytes, std::size_t buffers = 8, std::size_t spare = 0);
  BlockRing(const BlockRing&) = delete;
  BlockRing& operator=(const BlockRing&) = delete;
  ~BlockRing();

  bool full() const { return in_flight_.size() == most_buffers_; }
  bool empty() const { return in_flight_.empty(); }

  /// The transfers that have been started, and not yet been taken by `finish`.
  std::size_t size() const { return in_flight_.size(); }

  /// Returns true once the oldest transfer has ended, or false once fewer than `running` are
  /// running.
  bool await_oldest(std::size_t running = 0);

  /// The buffer that the next transfer uses. The ring must not be full.
  std::span<std::byte> buffer();

  void start(nvme::Direction direction, std::shared_ptr<OpenFile> file, std::uint64_t offset = 0,
             std::size_t bytes = 0);

  /// Waits for the oldest transfer. Its bytes stay until the next one starts.
  std::span<const std::byte> finish();

  /// Waits for all transfers, and then until the file is durable.
  void sync(std::shared_ptr<OpenFile> file);

  /// Waits for transfers that nobody wants any more.
  void abandon();

 private:
  /// What the transfers' callbacks write to.
  struct Endings {
    std::mutex mutex;
    std::condition_variable changed;
    std::size_t running = 0;
  };

  struct Flight {
    nvme::Direction direction;
    std::shared_ptr<OpenFile> file;
    std::span<std::byte> bytes;
    std::shared_ptr<std::optional<std::string>>
        cause;  ///< Set at the end, and empty if all is well.
  };

  void add_buffers(std::size_t count);
  Flight take_oldest();

  std::chrono::duration<double> timeout_;
  std::size_t most_buffers_;
  std::vector<std::unique_ptr<offload::HostPool>> pools_;
  std::vector<std::span<std::byte>> free_;
  std::deque<Flight> in_flight_;
  std::shared_ptr<Endings> endings_ = std::make_shared<Endings>();
  std::unique_ptr<nvme::IoQueue> queue_;
  bool stuck_ = false;
};

}  // namespace overspill::detail
