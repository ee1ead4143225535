#pragma once

#include <chrono>
#include <deque>
#include <future>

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

/// A ring of buffers, one block each, whose transfers overlap and are waited for in order.
class BlockRing {
 public:
  /// `bytes` is about how much will be moved, which a small job needs fewer buffers for.
  BlockRing(const FileIo& io, std::uint64_t bytes);
  BlockRing(const BlockRing&) = delete;
  BlockRing& operator=(const BlockRing&) = delete;
  ~BlockRing();

  bool full() const { return in_flight_.size() == depth_; }
  bool empty() const { return in_flight_.empty(); }

  /// The one that the next transfer uses. The ring may not be full.
  std::span<std::byte> buffer() const;

  void start(nvme::Direction direction, std::shared_ptr<OpenFile> file, std::uint64_t offset = 0,
             std::size_t bytes = 0);

  /// Waits for the oldest transfer. Its bytes stay until its buffer's next turn.
  std::span<const std::byte> finish();

  /// Waits for all transfers, and then until the file is durable.
  void sync(std::shared_ptr<OpenFile> file);

  /// Waits for transfers that nobody wants any more.
  void abandon();

 private:
  struct Flight {
    nvme::Direction direction;
    std::shared_ptr<OpenFile> file;
    std::span<std::byte> bytes;
    std::future<std::string> cause;
  };

  void await(const Flight& flight);

  std::chrono::duration<double> timeout_;
  std::size_t depth_;
  std::unique_ptr<offload::HostPool> pool_;
  std::deque<Flight> in_flight_;
  std::unique_ptr<nvme::IoQueue> queue_;
  std::size_t turn_ = 0;
  bool stuck_ = false;
};

}  // namespace overspill::detail
