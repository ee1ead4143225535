#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "overspill/model.h"

namespace overspill::detail {

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// A run of elements.
struct Extent {
  std::uint64_t first = 0;
  std::uint64_t count = 0;

  std::uint64_t end() const { return first + count; }

  /// What the two have in common, which may be empty.
  Extent overlap(const Extent& other) const;

  /// Consecutive pieces of at most `size` elements.
  std::vector<Extent> pieces(std::uint64_t size) const;
};

/// A tensor's place in its flat.
struct Member {
  TensorId id;
  Extent extent;
};

/// The tensors of one unit that share a dtype and their planes, end to end, padded so that it
/// splits into equal shards that direct I/O can move.
struct Flat {
  std::size_t unit = 0;
  DType dtype = DType::Float32;
  bool trainable = false;
  std::uint64_t elements = 0;
  std::vector<Member> members;
  int moment_count = 2;

  /// The members that overlap this part of the flat.
  std::span<const Member> members_in(const Extent& part) const;
};

struct Position {
  std::size_t flat = 0;
  std::size_t member = 0;
};

/// A tensor as files hold it.
struct WholeTensor {
  TensorSpec spec;
  std::vector<TensorId> parts;  ///< In the order of their rows. Most tensors are their only part.
};

/// In the model's order. Throws ConfigError unless the parts of each tensor fit together.
std::vector<WholeTensor> whole_tensors(const ModelSpec& model);

class Layout {
 public:
  /// In elements: at least 256 bytes for matrix kernels, and 4096 bytes for direct I/O. A tensor of
  /// bytes takes twice as many.
  static constexpr std::uint64_t kTensorAlignment = 128;
  static constexpr std::uint64_t kShardAlignment = 2048;

  static constexpr std::uint64_t scaled(std::uint64_t alignment, std::size_t width) {
    return width == 1 ? 2 * alignment : alignment;
  }

  Layout(ModelSpec model, int ranks, Algorithm algorithm = Algorithm::AdamW);

  const ModelSpec& model() const { return model_; }
  const std::vector<Flat>& flats() const { return flats_; }
  const Flat& flat(std::size_t index) const { return flats_[index]; }
  std::size_t units() const { return model_.size(); }
  int ranks() const { return ranks_; }

  /// These throw ConfigError for an index that is not in the model.
  const UnitSpec& unit(std::size_t index) const;
  const TensorSpec& tensor(TensorId id) const;
  Position position(TensorId id) const;

  const std::vector<std::size_t>& flats_of(std::size_t unit) const { return unit_flats_[unit]; }
  const std::vector<std::size_t>& trainable_flats_of(std::size_t unit) const {
    return unit_trainable_flats_[unit];
  }

 private:
  void place(TensorId id, Algorithm algorithm);

  ModelSpec model_;
  int ranks_;
  std::vector<Flat> flats_;
  std::vector<std::vector<std::size_t>> unit_flats_;
  std::vector<std::vector<std::size_t>> unit_trainable_flats_;
  std::vector<std::vector<Position>> positions_;
};

}  // namespace overspill::detail
