#pragma once

#include "src/files/block_ring.h"
#include "src/files/manifest.h"

namespace overspill::detail {

/// The name of one rank's file. No two saves share one, so none overwrites another's.
std::string state_file_name(std::uint64_t saved_at, int rank);

/// Note [Atomic saves]
/// A checkpoint is whatever its manifest names. A save writes files under new names, syncs them
/// and the directory, and renames its manifest over the last. Only when that is durable does it
/// delete the files that the last one named. A crash at any point leaves one save or the other.
///
/// This is rank 0's hold on the directory, for one save. Without `commit`, its files are deleted.
class SaveDirectory {
 public:
  /// Makes the directory, clears away what interrupted saves left, and checks the free space.
  SaveDirectory(const std::filesystem::path& path, std::uint64_t bytes);
  SaveDirectory(const SaveDirectory&) = delete;
  SaveDirectory& operator=(const SaveDirectory&) = delete;
  ~SaveDirectory();

  std::uint64_t saved_at() const { return saved_at_; }
  void commit(const Manifest& manifest, BlockRing& ring);

 private:
  void require_ours() const;
  void require_space(std::uint64_t bytes) const;

  std::filesystem::path path_;
  std::vector<std::filesystem::path> new_entries_in_;
  std::shared_ptr<OpenFile> directory_;
  std::uint64_t saved_at_ = 0;
  bool renamed_ = false;
};

/// Deletes the files of saves, other than these. It touches nothing that a save did not write.
void remove_state_files(const std::filesystem::path& directory, std::span<const SavedFile> kept);

}  // namespace overspill::detail
