#pragma once

#include "src/files/block_ring.h"
#include "src/files/manifest.h"

namespace overspill::detail {

/// Bytes of one of a checkpoint's files.
struct FileRange {
  std::size_t file = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Reads ranges of a checkpoint's files, ahead of their use, and hands over only bytes whose
/// block has matched its checksum.
class BlockReader {
 public:
  /// Opens all files, so that a save or a removal meanwhile does no harm.
  BlockReader(const FileIo& io, const std::filesystem::path& directory,
              std::vector<SavedFile> files);

  /// Drops what is left of the last ranges, and starts on these.
  void begin(std::vector<FileRange> ranges);

  /// The next bytes of the ranges, end to end: at least one, at most `most`. They last until the
  /// next call.
  std::span<const std::byte> next(std::uint64_t most);

  void fill(std::span<std::byte> out);
  std::string text(const FileRange& range);

 private:
  using Block = std::pair<std::size_t, std::uint64_t>;  // A file, and a block's number in it.

  bool can_start() const;
  void start_next();
  void advance();

  std::vector<SavedFile> records_;
  std::vector<std::shared_ptr<OpenFile>> files_;
  BlockRing ring_;
  std::deque<FileRange> ranges_;
  std::vector<Block> blocks_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  std::optional<Block> held_;
  std::span<const std::byte> contents_;
};

}  // namespace overspill::detail
