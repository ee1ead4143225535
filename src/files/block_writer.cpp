#include "src/files/block_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "nvme/direct_file.h"
#include "src/state/layout.h"

namespace overspill::detail {

BlockWriter::BlockWriter(BlockRing& ring, const std::filesystem::path& path, std::uint64_t bytes)
    : ring_(ring),
      file_(std::make_shared<OpenFile>(path, O_WRONLY | O_CREAT | O_EXCL)),
      record_{path.filename(), bytes, {}} {
  file_->check("reserve space for",
               nvme::reserve_space(file_->descriptor(), round_up(bytes, nvme::kAlignment)));
  nvme::enable_direct_io(file_->descriptor());
}

void BlockWriter::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    if (ring_.full()) ring_.finish();
    const std::size_t count = std::min(bytes.size(), kBlockBytes - filled_);
    std::memcpy(&ring_.buffer()[filled_], bytes.data(), count);
    bytes = bytes.subspan(count);
    filled_ += count;
    if (filled_ == kBlockBytes) send();
  }
}

void BlockWriter::send() {
  record_.checksums += checksum_of(ring_.buffer().first(filled_));
  ring_.start(nvme::Direction::Write, file_, sent_, filled_);
  sent_ += std::exchange(filled_, 0);
}

SavedFile BlockWriter::finish() {
  if (appended() != record_.bytes) throw Error("Internal error: a file is not as long as planned.");
  if (filled_ > 0) send();
  while (!ring_.empty()) ring_.finish();
  // Direct I/O writes whole pages, so cut the file back to its true length.
  if (ftruncate(file_->descriptor(), static_cast<off_t>(sent_)) != 0) file_->check("trim", errno);
  ring_.sync(file_);
  return record_;
}

}  // namespace overspill::detail
