#pragma once

// The file that makes a directory a checkpoint. overspill/checkpoint.h describes the format.

#include <filesystem>
#include <span>

#include "overspill/config.h"
#include "overspill/error.h"
#include "src/state/layout.h"

namespace overspill::detail {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr std::uint64_t kFormatVersion = 3;

/// Files are checked, and moved, in blocks of this size.
inline constexpr std::size_t kBlockBytes = std::size_t{2} << 20;

/// A checkpoint from a later release. It is not damaged, so a search for the latest never skips it.
class NewerFormat final : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// Consecutive elements of a tensor that have the same step count, and either all have moments or
/// none do. Blocks of int8 moments count from the run's start.
struct SavedRun {
  Extent extent;
  std::uint64_t step = 0;
  bool has_moments = false;
};

struct SavedTensor {
  TensorSpec spec;
  std::vector<SavedRun> runs;  ///< Only a tensor that was trained in parts can have several.
  int moment_count = 2;

  /// Adds the next part, to the last run if that loses nothing.
  void append(std::uint64_t elements, std::uint64_t step, bool has_moments, MomentType moments);

  /// The runs that overlap these elements.
  std::span<const SavedRun> runs_in(const Extent& part) const;

  /// The largest step count of the runs.
  std::uint64_t step() const;
};

struct SavedFile {
  std::string name;
  std::uint64_t bytes = 0;
  std::string checksums;  ///< Those of its blocks, end to end.

  bool matches(std::uint64_t block, std::span<const std::byte> contents) const;
};

struct Manifest {
  std::uint64_t saved_at = 0;  ///< Nanoseconds since 1970.
  std::vector<SavedTensor> tensors;
  std::vector<SavedFile> files;  ///< One for each rank.
  MomentType moments = MomentType::Float32;
  std::vector<SavedFile> attachments = {};

  /// The lowest format version that can hold this manifest, so that older releases read what they
  /// can.
  std::uint64_t version() const;

  std::string to_text() const;

  /// Throws Error with the cause, or NewerFormat.
  static Manifest parse(std::string_view text);

  /// Also checks that the files are there, at their sizes. Throws CheckpointError.
  static Manifest read(const std::filesystem::path& directory);
};

/// XXH3, as 16 hexadecimal digits.
std::string checksum_of(std::span<const std::byte> bytes);

/// Puts the checksum in front of the other keys of a JSON object.
std::string seal_manifest(std::string_view object);

CheckpointError damaged(const std::filesystem::path& file, std::string_view cause);

}  // namespace overspill::detail
