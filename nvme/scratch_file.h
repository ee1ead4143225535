#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace overspill::nvme {

/// Checks that each directory can hold scratch files, and returns how many bytes can be striped
/// evenly over them. A missing directory is made only if its parent exists, so that a drive that
/// is not mounted is noticed.
std::uint64_t scratch_capacity(std::span<const std::filesystem::path> directories);

/// A preallocated file with no name: no other job can open it, and the kernel frees it when the
/// process ends, however that happens.
class ScratchFile {
 public:
  ScratchFile(std::filesystem::path directory, std::uint64_t bytes);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& directory() const { return directory_; }

  /// False if the file system has no direct I/O. Transfers then go through the page cache.
  bool direct() const { return direct_; }

 private:
  std::filesystem::path directory_;
  int descriptor_;
  bool direct_ = false;
};

}  // namespace overspill::nvme
