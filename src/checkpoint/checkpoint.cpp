#include "overspill/checkpoint.h"

#include <fmt/core.h>

#include "src/checkpoint/attachments.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/stored_state.h"
#include "src/state/field_reader.h"

namespace overspill {

namespace fs = std::filesystem;

Checkpoint::Checkpoint(const fs::path& directory)
    : state_(std::make_shared<detail::StoredState>(directory, detail::FileIo{})) {}

std::optional<fs::path> Checkpoint::latest(const fs::path& root, const WarningHandler& warn) {
  std::error_code error;
  if (!fs::exists(root, error) && !error) return std::nullopt;
  std::vector<fs::path> places{root};
  for (const auto& entry : fs::directory_iterator(root, error)) places.push_back(entry.path());
  if (error) {
    throw IoError(fmt::format("Cannot look for checkpoints in '{}': {}. Check the path.",
                              root.string(), error.message()));
  }
  std::optional<std::pair<std::uint64_t, fs::path>> newest;
  for (const fs::path& place : places) {
    if (!fs::exists(place / detail::kManifestName, error)) continue;
    try {
      const std::pair found(detail::Manifest::read(place).saved_at, place);
      if (!newest || found > *newest) newest = found;
    } catch (const detail::NewerFormat&) {
      throw;
    } catch (const CheckpointError& damage) {
      if (warn) warn(fmt::format("Passing over a checkpoint. {}", damage.what()));
    }
  }
  return newest ? std::optional(newest->second) : std::nullopt;
}

void Checkpoint::attach(const fs::path& directory, const std::vector<std::string>& names) {
  detail::Manifest::read(directory);  // Taking hold of another directory would clear it.
  detail::SaveDirectory place(directory, 0);
  detail::Manifest manifest = detail::Manifest::read(directory);
  detail::BlockRing ring({}, 0);
  for (const std::string& name : names) {
    std::erase_if(manifest.attachments, [&](auto& file) { return file.name == name; });
    manifest.attachments.push_back(detail::attach(directory, name, ring));
  }
  place.commit(manifest, ring);
}

void Checkpoint::remove(const fs::path& directory) {
  std::error_code error;
  if (fs::remove(directory / detail::kManifestName, error); error) {
    throw IoError(fmt::format("Cannot remove the checkpoint '{}': {}. Check your rights.",
                              directory.string(), error.message()));
  }
  detail::remove_state_files(directory, {});
  fs::remove(directory, error);  // Only if nothing else is in it.
}

std::vector<TensorSpec> Checkpoint::tensors() const {
  std::vector<TensorSpec> specs;
  for (const auto& tensor : state_->manifest().tensors) specs.push_back(tensor.spec);
  return specs;
}

std::uint64_t Checkpoint::step_count(const std::string& tensor) const {
  return state_->tensor(tensor).step();
}

MomentType Checkpoint::moments() const {
  return state_->manifest().moments;
}

int Checkpoint::ranks() const {
  return static_cast<int>(state_->manifest().files.size());
}

std::uint64_t Checkpoint::bytes() const {
  std::uint64_t total = 0;
  for (const detail::SavedFile& file : state_->manifest().files) total += file.bytes;
  return total;
}

std::string Checkpoint::shared_extra() const {
  return state_->extra(0, detail::kSharedExtra).value_or("");
}

void Checkpoint::read(const std::string& tensor, Field field, DType dtype, std::span<std::byte> out,
                      std::uint64_t first) const {
  if (field == Field::Gradient) {
    throw ConfigError("A checkpoint holds no gradients. Read them from the engine, before step.");
  }
  const detail::SavedTensor& saved = state_->tensor(tensor);
  const detail::Extent part = detail::part_to_read(saved.spec, dtype, out.size(), first);
  state_->read(saved, field, dtype, part, out.data());
}

void Checkpoint::verify(const Progress& progress) const {
  verify_attachments();
  state_->verify(state_->everything(), progress);
}

void Checkpoint::verify_attachments(std::string_view prefix) const {
  for (const detail::SavedFile& file : state_->manifest().attachments) {
    if (file.name.starts_with(prefix)) detail::verify_attachment(state_->directory(), file);
  }
}

}  // namespace overspill
