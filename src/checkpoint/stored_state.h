#pragma once

#include <deque>
#include <map>

#include "overspill/checkpoint.h"
#include "src/files/block_reader.h"
#include "src/files/pieces.h"
#include "src/files/safetensors.h"

namespace overspill::detail {

/// An open checkpoint, which knows where each element of each plane is.
class StoredState {
 public:
  /// Throws CheckpointError unless the files hold everything that the manifest lists.
  StoredState(std::filesystem::path directory, const FileIo& io);

  const std::filesystem::path& directory() const { return directory_; }
  const Manifest& manifest() const { return manifest_; }
  BlockReader& reader() { return reader_; }

  /// Throws CheckpointError if there is none of that name.
  const SavedTensor& tensor(const std::string& name) const;

  /// The stack that holds this tensor too, if it is a group of experts that release 0.2.0 saved.
  const SavedTensor* stack_of(const SavedTensor& tensor) const;

  /// Appends the ranges that hold these elements, which lie in one run.
  void locate(const SavedTensor& tensor, Plane plane, Extent part,
              std::vector<FileRange>& ranges) const;

  /// Copies such elements as they are stored. It drops what the reader had begun.
  void copy(const SavedTensor& tensor, Plane plane, const Extent& part, void* out);

  /// As `Engine::read`. It drops what the reader had begun.
  void read(const SavedTensor& tensor, Field field, DType dtype, const Extent& part,
            std::byte* out);

  std::optional<std::string> extra(std::size_t rank, const char* name);

  /// The whole of every file.
  std::vector<FileRange> everything() const;

  /// Compares the ranges with their checksums.
  void verify(const std::vector<FileRange>& ranges, const Progress& progress);

 private:
  /// By the name of their plane and tensor, and then by their first element.
  using Pieces = std::map<std::uint64_t, FileRange>;

  void index(std::size_t file);
  void add_piece(std::size_t file, const std::string& key, const StoredTensor& stored);

  /// Lets tensors that earlier releases saved be found by today's names. See migrations.cpp.
  void add_current_names();
  void join_groups(const std::string& prefix, const std::string& suffix);

  std::filesystem::path directory_;
  Manifest manifest_;
  BlockReader reader_;
  std::map<std::string, const SavedTensor*> tensors_;
  std::deque<SavedTensor> stacks_;
  std::map<const SavedTensor*, const SavedTensor*> stack_of_;
  std::map<std::pair<std::string, Plane>, Pieces> pieces_;
  std::map<std::pair<std::size_t, std::string>, FileRange> extras_;
};

std::uint64_t total_bytes(const std::vector<FileRange>& ranges);

}  // namespace overspill::detail
