#include "src/files/block_reader.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <numeric>

#include "kernels/host/simd.h"
#include "nvme/direct_file.h"

namespace overspill::detail {
namespace {

/// The number of reads in flight. Drives finish them in any order, so as many spare buffers again
/// hold the blocks that arrive ahead of a slow one.
constexpr std::size_t kReads = 16;

}  // namespace

BlockReader::BlockReader(const FileIo& io, const std::filesystem::path& directory,
                         std::vector<SavedFile> files)
    : records_(std::move(files)),
      ring_(io,
            std::transform_reduce(records_.begin(), records_.end(), std::uint64_t{0}, std::plus(),
                                  std::mem_fn(&SavedFile::bytes)),
            kReads, kReads) {
  for (const SavedFile& record : records_) {
    files_.push_back(std::make_shared<OpenFile>(directory / record.name, O_RDONLY));
    nvme::enable_direct_io(files_.back()->descriptor());
  }
}

void BlockReader::begin(std::vector<FileRange> ranges) {
  ring_.abandon();
  std::erase_if(ranges, [](const FileRange& range) { return range.bytes == 0; });
  ranges_.assign(ranges.begin(), ranges.end());
  blocks_.clear();
  started_ = finished_ = 0;
  for (const auto& [file, offset, bytes] : ranges) {
    for (auto number = offset / kBlockBytes; number * kBlockBytes < offset + bytes; ++number) {
      const Block block{file, number};
      if (block != (blocks_.empty() ? held_ : blocks_.back())) blocks_.push_back(block);
    }
  }
}

bool BlockReader::can_start() const {
  return started_ < blocks_.size() && !ring_.full();
}

void BlockReader::start_next() {
  const auto [file, number] = blocks_[started_++];
  const std::uint64_t offset = number * kBlockBytes;
  ring_.start(nvme::Direction::Read, files_[file], offset,
              std::min<std::uint64_t>(kBlockBytes, records_[file].bytes - offset));
}

void BlockReader::advance() {
  held_.reset();
  while (can_start() && ring_.size() < kReads) start_next();
  while (can_start() && !ring_.await_oldest(kReads)) start_next();
  const auto [file, number] = blocks_.at(finished_++);
  contents_ = ring_.finish();
  if (!records_[file].matches(number, contents_)) {
    throw damaged(
        files_[file]->path(),
        fmt::format("the block at byte {} does not match its checksum", number * kBlockBytes));
  }
  held_ = {file, number};
}

std::span<const std::byte> BlockReader::next(std::uint64_t most) {
  FileRange& range = ranges_.at(0);
  if (held_ != Block{range.file, range.offset / kBlockBytes}) advance();
  const std::span<const std::byte> rest = contents_.subspan(range.offset % kBlockBytes);
  const std::uint64_t count = std::min({most, range.bytes, std::uint64_t{rest.size()}});
  range.offset += count;
  range.bytes -= count;
  if (range.bytes == 0) ranges_.pop_front();
  return rest.first(count);
}

void BlockReader::fill(std::span<std::byte> out) {
  while (!out.empty()) {
    const std::span<const std::byte> bytes = next(out.size());
    kernels::simd::copy(out.data(), bytes.data(), bytes.size());
    out = out.subspan(bytes.size());
  }
}

std::string BlockReader::text(const FileRange& range) {
  std::string result(range.bytes, 0);
  begin({range});
  fill(std::as_writable_bytes(std::span(result)));
  return result;
}

}  // namespace overspill::detail
