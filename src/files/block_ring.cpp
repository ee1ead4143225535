#include "src/files/block_ring.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "nvme/transfer.h"
#include "offload/interrupt.h"
#include "src/files/manifest.h"
#include "src/state/layout.h"

namespace overspill::detail {
namespace {

const char* verb_of(nvme::Direction direction) {
  return std::array{"read", "write", "sync"}.at(static_cast<std::size_t>(direction));
}

}  // namespace

OpenFile::OpenFile(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) check("open", errno);
}

OpenFile::~OpenFile() {
  ::close(descriptor_);
}

void OpenFile::fail(const char* verb, const std::string& cause) const {
  throw IoError(fmt::format("Cannot {} '{}': {}. Check the drive, its free space and your rights.",
                            verb, path_.string(), cause));
}

void OpenFile::check(const char* verb, int error) const {
  if (error != 0) fail(verb, std::generic_category().message(error));
}

BlockRing::BlockRing(const FileIo& io, std::uint64_t bytes, std::size_t buffers, std::size_t spare)
    : timeout_(io.timeout),
      most_buffers_(std::min<std::uint64_t>(bytes / kBlockBytes + 1, buffers + spare)) {
  add_buffers(std::min(most_buffers_, buffers));
  queue_ = nvme::make_io_queue(io.backend, static_cast<unsigned>(most_buffers_),
                               pools_.front()->memory(), [](const std::string&) {});
  if (io.wrap_queue) queue_ = io.wrap_queue(std::move(queue_));
}

BlockRing::~BlockRing() {
  try {
    abandon();
  } catch (const Error&) {
    // A drive that has not answered may still use the buffers, and its queue would never drain.
    for (auto& pool : pools_) static_cast<void>(pool.release());
    static_cast<void>(queue_.release());
  }
}

void BlockRing::add_buffers(std::size_t count) {
  const auto& pool = pools_.emplace_back(std::make_unique<offload::HostPool>(count * kBlockBytes));
  while (count-- > 0) free_.push_back(pool->memory().subspan(count * kBlockBytes, kBlockBytes));
}

std::span<std::byte> BlockRing::buffer() {
  if (free_.empty()) add_buffers(1);
  return free_.back();
}

void BlockRing::start(nvme::Direction direction, std::shared_ptr<OpenFile> file,
                      std::uint64_t offset, std::size_t bytes) {
  const std::span<std::byte> whole = buffer().first(round_up(bytes, nvme::kAlignment));
  const auto cause = std::make_shared<std::optional<std::string>>();
  free_.pop_back();
  in_flight_.push_back({direction, file, whole.first(bytes), cause});
  {
    const std::lock_guard lock(endings_->mutex);
    ++endings_->running;
  }
  // The callback holds the file open, so that its descriptor is not reused during the transfer.
  const auto done = [cause, file, endings = endings_](const std::string& text) {
    const std::lock_guard lock(endings->mutex);
    *cause = text;
    --endings->running;
    endings->changed.notify_one();
  };
  nvme::carry_out(*queue_, {direction, file->descriptor(), offset, whole, bytes, done});
}

// See Note [Interrupted waits].
bool BlockRing::await_oldest(std::size_t running) {
  using Clock = std::chrono::steady_clock;
  const Flight& oldest = in_flight_.front();
  const Clock::time_point start = Clock::now();
  const auto is_over = [&] { return oldest.cause->has_value() || endings_->running < running; };
  offload::InterruptWatch watch;
  std::unique_lock lock(endings_->mutex);
  while (!stuck_) {
    if (endings_->changed.wait_for(lock, offload::InterruptWatch::kPollInterval, is_over)) {
      return oldest.cause->has_value();
    }
    if (watch.gives_up(in_flight_.size() - endings_->running)) {
      stuck_ = true;
      throw offload::interrupted_waiting_for("the checkpoint's drive");
    }
    stuck_ = Clock::now() - start >= timeout_;
  }
  oldest.file->fail(verb_of(oldest.direction),
                    fmt::format("the drive has not answered for {:g} s", timeout_.count()));
}

BlockRing::Flight BlockRing::take_oldest() {
  await_oldest();
  Flight flight = std::move(in_flight_.front());
  in_flight_.pop_front();
  free_.emplace_back(flight.bytes.data(), kBlockBytes);
  return flight;
}

std::span<const std::byte> BlockRing::finish() {
  const Flight flight = take_oldest();
  if (const std::string cause = flight.cause->value_or(""); !cause.empty()) {
    flight.file->fail(verb_of(flight.direction), cause);
  }
  return flight.bytes;
}

void BlockRing::sync(std::shared_ptr<OpenFile> file) {
  while (!empty()) finish();
  start(nvme::Direction::Sync, std::move(file));
  finish();
}

void BlockRing::abandon() {
  while (!empty()) take_oldest();
}

}  // namespace overspill::detail
