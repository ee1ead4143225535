#include "src/checkpoint/block_ring.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "nvme/transfer.h"
#include "src/checkpoint/manifest.h"
#include "src/state/layout.h"

namespace overspill::detail {
namespace {

/// Enough for any one drive. With twice as many, they leave the caches, and loads are slower.
constexpr std::uint64_t kMostBlocksInFlight = 8;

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

BlockRing::BlockRing(const FileIo& io, std::uint64_t bytes)
    : timeout_(io.timeout),
      depth_(std::min(bytes / kBlockBytes + 1, kMostBlocksInFlight)),
      pool_(std::make_unique<offload::HostPool>(depth_ * kBlockBytes)),
      queue_(nvme::make_io_queue(io.backend, static_cast<unsigned>(depth_), pool_->memory(),
                                 [](const std::string&) {})) {
  if (io.wrap_queue) queue_ = io.wrap_queue(std::move(queue_));
}

BlockRing::~BlockRing() {
  try {
    abandon();
  } catch (const IoError&) {
    // A drive that has not answered may still use the buffers, and its queue would never drain.
    static_cast<void>(pool_.release());
    static_cast<void>(queue_.release());
  }
}

std::span<std::byte> BlockRing::buffer() const {
  return pool_->memory().subspan(turn_ % depth_ * kBlockBytes, kBlockBytes);
}

void BlockRing::start(nvme::Direction direction, std::shared_ptr<OpenFile> file,
                      std::uint64_t offset, std::size_t bytes) {
  const std::span<std::byte> whole = buffer().first(round_up(bytes, nvme::kAlignment));
  const auto cause = std::make_shared<std::promise<std::string>>();
  ++turn_;
  in_flight_.push_back({direction, file, whole.first(bytes), cause->get_future()});
  // The callback keeps the descriptor from being reused.
  nvme::carry_out(*queue_, {direction, file->descriptor(), offset, whole, bytes,
                            [cause, file](const std::string& text) { cause->set_value(text); }});
}

void BlockRing::await(const Flight& flight) {
  stuck_ = stuck_ || flight.cause.wait_for(timeout_) == std::future_status::timeout;
  if (!stuck_) return;
  flight.file->fail(verb_of(flight.direction),
                    fmt::format("the drive has not answered for {:g} s", timeout_.count()));
}

std::span<const std::byte> BlockRing::finish() {
  await(in_flight_.front());
  Flight flight = std::move(in_flight_.front());
  in_flight_.pop_front();
  if (const std::string cause = flight.cause.get(); !cause.empty()) {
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
  for (; !empty(); in_flight_.pop_front()) await(in_flight_.front());
}

}  // namespace overspill::detail
