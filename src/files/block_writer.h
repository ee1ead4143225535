#pragma once

#include "src/files/block_ring.h"
#include "src/files/manifest.h"

namespace overspill::detail {

/// Writes a new file from start to end, with direct I/O, and notes each block's checksum.
class BlockWriter {
 public:
  /// Takes the space at once.
  BlockWriter(BlockRing& ring, const std::filesystem::path& path, std::uint64_t bytes);

  void append(std::span<const std::byte> bytes);
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }

  /// The contents are durable on return.
  SavedFile finish();

  std::uint64_t appended() const { return sent_ + filled_; }

 private:
  void send();

  BlockRing& ring_;
  std::shared_ptr<OpenFile> file_;
  SavedFile record_;
  std::uint64_t sent_ = 0;
  std::size_t filled_ = 0;
};

}  // namespace overspill::detail
