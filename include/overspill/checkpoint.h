#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "overspill/config.h"
#include "overspill/model.h"

namespace overspill {

namespace detail {
class StoredState;
}

enum class Field : std::uint8_t { Weight, ExpAvg, ExpAvgSq };

/// Bytes of your own that a checkpoint carries, such as the position in the data.
struct Extras {
  std::string shared;  ///< Rank 0's, which every rank gets back.

  /// Each rank's own. It does not come back on another number of ranks.
  std::optional<std::string> own;
};

/// Told now and then how many of this rank's bytes are done. It may not call the engine.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// Reads what `Engine::save` wrote, in little memory and with no engine. Every byte is compared
/// with its checksum as it is read, and damage throws CheckpointError with the file's name. One
/// thread at a time may use it. See docs/checkpoints.md.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& directory);

  /// The complete checkpoint that was saved last, among `root` and the directories in it. `warn`
  /// is told of newer ones that have been damaged since.
  static std::optional<std::filesystem::path> latest(const std::filesystem::path& root,
                                                     const WarningHandler& warn = {});

  /// Deletes a checkpoint's files, so that at no time a part of it looks complete.
  static void remove(const std::filesystem::path& directory);

  std::vector<TensorSpec> tensors() const;
  std::uint64_t step_count(const std::string& tensor) const;
  int ranks() const;
  std::uint64_t bytes() const;
  std::string shared_extra() const;

  /// As `Engine::read`.
  void read(const std::string& tensor, Field field, DType dtype, std::span<std::byte> out,
            std::uint64_t first = 0) const;

  /// Reads everything.
  void verify(const Progress& progress = {}) const;

 private:
  std::shared_ptr<detail::StoredState> state_;
};

}  // namespace overspill
