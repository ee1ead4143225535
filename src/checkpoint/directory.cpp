#include "src/checkpoint/directory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <algorithm>

#include "overspill/size.h"
#include "src/files/block_writer.h"
#include "src/settings/json.h"

namespace overspill::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDraftName = "manifest.json.part";

/// Returns the time at which the file's save began, or nothing if no save wrote the file.
std::optional<std::uint64_t> save_of(const std::string& name) {
  constexpr std::size_t kTimeAt = 6;
  constexpr std::size_t kRankAt = 23;
  if (name.size() <= kRankAt) return std::nullopt;
  const std::uint64_t time = std::strtoull(&name[kTimeAt], nullptr, 16);
  const auto rank = static_cast<int>(std::strtol(&name[kRankAt], nullptr, 10));
  return name == state_file_name(time, rank) ? std::optional(time) : std::nullopt;
}

template <typename Doomed>
void remove_saves(const fs::path& directory, const Doomed& doomed) {
  std::error_code ignored;  // What cannot be deleted only takes space.
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, ignored)) {
    const std::string name = entry.path().filename();
    if (name == kDraftName || (save_of(name) && doomed(name))) fs::remove(entry, ignored);
  }
}

}  // namespace

std::string state_file_name(std::uint64_t saved_at, int rank) {
  return fmt::format("state-{:016x}-{:05}.safetensors", saved_at, rank);
}

void remove_state_files(const fs::path& directory, std::span<const SavedFile> kept) {
  remove_saves(directory, [&](const std::string& name) {
    return std::none_of(kept.begin(), kept.end(), [&](auto& file) { return file.name == name; });
  });
}

SaveDirectory::SaveDirectory(const fs::path& path, std::uint64_t bytes) : path_(path) {
  std::error_code error;
  for (fs::path made = fs::absolute(path); !fs::exists(made, error) && made.has_relative_path();) {
    new_entries_in_.push_back(made = made.parent_path());
  }
  if (fs::create_directories(path, error); error) {
    throw IoError(fmt::format("Cannot make the directory '{}': {}. Save somewhere else.",
                              path.string(), error.message()));
  }
  directory_ = std::make_shared<OpenFile>(path, O_RDONLY | O_DIRECTORY);
  if (flock(directory_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw IoError(
        fmt::format("Another job is saving to '{}'. Give each its own directory.", path.string()));
  }
  saved_at_ = static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
  if (!fs::exists(path / kManifestName, error)) {
    remove_state_files(path, {});
  } else {
    require_ours();
  }
  require_space(bytes);
}

void SaveDirectory::require_ours() const {
  try {
    remove_state_files(path_, Manifest::read(path_).files);
  } catch (const NewerFormat&) {
    throw;
  } catch (const CheckpointError&) {
    // A damaged checkpoint may be replaced, but its files stay until it is.
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (save_of(entry.path().filename())) return remove_saves(path_, [](auto&) { return false; });
    }
    throw CheckpointError(
        fmt::format("'{}' belongs to no checkpoint, and a save would replace it. Move it away, or "
                    "save somewhere else.",
                    (path_ / kManifestName).string()));
  }
}

void SaveDirectory::require_space(std::uint64_t bytes) const {
  std::error_code error;
  const std::uint64_t free = fs::space(path_, error).available;
  if (error || free >= bytes) return;
  throw IoError(fmt::format(
      "The checkpoint needs {} and '{}' has {} free, so it is short by {}. Nothing was written. "
      "Free some space, or save somewhere else.",
      format_size(bytes), path_.string(), format_size(free), format_size(bytes - free)));
}

SaveDirectory::~SaveDirectory() {
  if (!renamed_) remove_saves(path_, [&](auto& name) { return save_of(name) == saved_at_; });
  flock(directory_->descriptor(), LOCK_UN);  // A forked child may have the descriptor too.
}

void SaveDirectory::commit(const Manifest& manifest, BlockRing& ring) {
  std::error_code error;
  for (const SavedFile& file : manifest.files) {
    if (fs::exists(path_ / file.name, error)) continue;
    throw IoError(fmt::format("Rank 0 cannot see '{}'. Save to a directory that all ranks share.",
                              (path_ / file.name).string()));
  }
  const std::string text = manifest.to_text();
  if (text.size() > kLongestIndex) throw IoError("The manifest would be too long to read again.");
  BlockWriter draft(ring, path_ / kDraftName, text.size());
  draft.append(text);
  draft.finish();
  for (const fs::path& parent : new_entries_in_) {
    ring.sync(std::make_shared<OpenFile>(parent, O_RDONLY | O_DIRECTORY));
  }
  ring.sync(directory_);
  fs::rename(path_ / kDraftName, path_ / kManifestName, error);
  directory_->check("rename a file in", error.value());
  // If the next sync fails, either manifest may survive, so both keep their files.
  renamed_ = true;
  ring.sync(directory_);
  remove_state_files(path_, manifest.files);
}

}  // namespace overspill::detail
