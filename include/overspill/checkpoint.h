#pragma once

// The format of a checkpoint
//
// A checkpoint is a directory with `manifest.json`, and for each rank a file
// `state-<time of the save, in hex>-<rank>.safetensors`. A save writes the lowest version that can
// hold it. Compact moments, and frozen tensors that are neither fp32 nor bf16, need version 2. A
// tensor with several runs, or with one moment, needs version 3.
//
// The manifest starts with the 28 bytes `{"xxh3": "<16 hex digits>",`. The digits are the 64-bit
// XXH3 of the rest of the file. Its other keys are:
// - `format`: "overspill checkpoint". `version`: 1, 2 or 3.
// - `moments`, from version 2: fp32, bf16 or int8.
// - `saved_at`: nanoseconds since 1970.
// - `tensors`: each with `name`, `shape`, `dtype` (fp32 or bf16), `trainable`, `step`, and
//   `moments`, which says whether it has planes other than `weight`. From version 2, `dtype` may be
//   `bytes`, and `shape` then counts elements of `element_type`, a safetensors type. In version 3,
//   `runs` may replace `step` and `moments`: it lists those two and `elements` for each run of
//   elements. The parts of a tensor become separate runs if they differ in those two, or end inside
//   a block of int8 moments. Also in version 3, `"moment_count": 1` means no `exp_avg_sq`.
// - `files`: each with `name` (without a slash), `bytes`, and `xxh3`, the checksums of its 2 MiB
//   blocks, end to end.
// - `attachments`, optional: the same for a trainer's own files, whose names may have slashes.
//
// The files hold one-dimensional pieces named `<plane>:<first element>:<tensor>`. The pieces of one
// plane and one tensor, joined, give that tensor in row-major order. The planes are:
// - `weight`: F32, BF16, or U8 for `bytes`, whose pieces count bytes.
// - `remainder`: I16, for a bf16 tensor with moments. The bits of the fp32 master are
//   `(weight << 16) + remainder`.
// - `exp_avg`, `exp_avg_sq`: F32 or BF16. A tensor without them has moments of zero.
// - `moment_codes`: U16, for int8 moments. The low byte is `rung`, and the high byte is the signed
//   `level`.
// - `moment_scales`: U64, one for each 128 elements of the tensor or its run. The low half is the
//   integer `ladder`, and the high half is the fp32 `step`.
//
// These lines decode int8 moments, where `float` reads 32 bits as an fp32 value:
//   bits       = 0 if rung == 0 else (ladder | 31) - ((rung - 1) << (ladder & 31))
//   exp_avg_sq = float(bits)
//   exp_avg    = level * step * float(((bits >> 24) + 64) << 23)
//
// `shared_extra`, in rank 0's file, and `own_extra` are U8 and belong to the trainer. Python stores
// a safetensors file in each, whose tensor `tree` is JSON. There, a list or a scalar stands for
// itself. Any other value is an object whose one key names its type, such as `{"dict": pairs}`,
// `{"tuple": items}` or `{"tensor": key}`. Python's extras.py lists them all.
//
// Release 0.2.0 stored each group of experts under its own name, such as
// `experts.groups.0.down_proj`. A load joins those.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/config.h"
#include "overspill/model.h"

namespace overspill {

namespace detail {
class StoredState;
}

/// `Gradient` can be read only from an engine, and only between backward and step.
enum class Field : std::uint8_t { Weight, ExpAvg, ExpAvgSq, Gradient };

/// Bytes of your own that a checkpoint carries, such as the position in the data.
struct Extras {
  std::string shared;  ///< Rank 0's, which every rank gets back.

  /// Each rank's own. It does not come back on another number of ranks.
  std::optional<std::string> own;
};

/// With `Weights`, the engine keeps its own moments and step counts.
enum class LoadScope : std::uint8_t { Everything, Weights };

/// A checkpoint that `Engine::check_load` has accepted: it is intact and matches the model.
struct CheckedLoad {
  std::filesystem::path directory;
  LoadScope scope = LoadScope::Everything;
  std::uint64_t saved_at = 0;  ///< Tells this save from one that replaces it.
  Extras extras;
  bool is_loaded =
      false;  ///< `Engine::load` sets it, even if it then throws what `progress` threw.
};

/// Reads what `Engine::save` wrote, in little memory and with no engine. Every byte is compared
/// with its checksum as it is read, and damage throws CheckpointError with the file's name. One
/// thread at a time may use it. See docs/checkpoints.md.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& directory);

  /// The complete checkpoint that was saved last, among `root` and the directories in it. `warn`
  /// gets a message for each newer one that is damaged.
  static std::optional<std::filesystem::path> latest(const std::filesystem::path& root,
                                                     const WarningHandler& warn = {});

  /// Records the checksums of files of your own in a saved checkpoint's directory, such as
  /// "tokenizer/vocab.json", and makes them durable. A load does not need them. One rank calls it.
  static void attach(const std::filesystem::path& directory, const std::vector<std::string>& names);

  /// Deletes a checkpoint's files, in an order that never leaves a part that looks complete.
  static void remove(const std::filesystem::path& directory);

  std::vector<TensorSpec> tensors() const;
  std::uint64_t step_count(const std::string& tensor) const;
  MomentType moments() const;
  int ranks() const;
  std::uint64_t bytes() const;
  std::string shared_extra() const;

  /// As `Engine::read`.
  void read(const std::string& tensor, Field field, DType dtype, std::span<std::byte> out,
            std::uint64_t first = 0) const;

  /// Reads every byte, and throws CheckpointError if one is damaged.
  void verify(const Progress& progress = {}) const;

  /// The same for only those attachments whose names start with `prefix`.
  void verify_attachments(std::string_view prefix = {}) const;

 private:
  std::shared_ptr<detail::StoredState> state_;
};

/// One tensor of an export. Its values are read a piece at a time, from first to last.
struct ExportTensor {
  std::string name;
  std::string type;  ///< As safetensors spells it, such as "BF16".
  std::uint64_t element_bytes = 0;
  std::vector<std::uint64_t> shape;

  /// Fills `out` with the elements from `first` on.
  std::function<void(std::span<std::byte> out, std::uint64_t first)> read;
};

/// What `write_export` writes.
struct Export {
  /// The tensors of each safetensors file, by its path inside the directory.
  std::map<std::string, std::vector<ExportTensor>> files;

  /// Above this size, "model.safetensors" is split into numbered files with an index.
  std::uint64_t file_bytes = 5'000'000'000;

  /// Optional. Puts other files, such as configs, in the folder that it is given. It runs only on
  /// rank 0, and throws IoError if it cannot write.
  std::function<void(const std::filesystem::path& folder)> add_files;

  /// On several ranks, all read every tensor and rank 0 writes. `broadcast` is `Engine`'s.
  int rank = 0;
  std::function<void(std::span<std::byte>)> broadcast;
};

/// Writes a model's files in little memory. They replace an earlier export only once all are
/// complete. If rank 0 cannot write, every rank throws IoError.
void write_export(const Export& contents, const std::filesystem::path& directory);

}  // namespace overspill
