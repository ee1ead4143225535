#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "overspill/dtype.h"

namespace overspill {

/// Says that a tensor is a run of rows of a larger one, such as some of a stack of experts.
struct Rows {
  std::string of;           ///< The larger tensor's name.
  std::uint64_t first = 0;  ///< Along the first dimension.
};

struct TensorSpec {
  std::string name;  ///< Unique in the model, and the tensor's key in safetensors files.
  std::vector<std::uint64_t> shape;
  DType dtype = DType::Float32;
  bool trainable = true;

  /// Only for `DType::Bytes`: the type that `shape` counts, as safetensors spells it, such as
  /// "F16". Files are read and written with this type.
  std::string element_type = "U8";

  /// For a tensor that is too large for one unit. Declare all of its parts, and not the tensor
  /// itself. Checkpoints and weight files hold it whole, so they suit any division.
  std::optional<Rows> rows = std::nullopt;

  /// Marks a matrix of a block, or a stack of them. `Algorithm::Muon` plans Muon for those.
  bool is_block_matrix = false;

  /// The number of elements, or for `DType::Bytes` of bytes. Offsets into the tensor count the
  /// same. Throws ConfigError if it is absurd.
  std::uint64_t elements() const;

  /// The name of the tensor that files hold it in, and its first element there.
  const std::string& stored_name() const { return rows ? rows->of : name; }
  std::uint64_t stored_offset() const;
};

/// Tensors that are fetched together, such as one transformer block.
struct UnitSpec {
  std::string name;
  std::vector<TensorSpec> tensors;
};

/// The units, in about the order of a forward pass. Declare a tied tensor once: each place that
/// uses it fetches that unit and submits a gradient, and the gradients add up.
using ModelSpec = std::vector<UnitSpec>;

/// `model[unit].tensors[index]`.
struct TensorId {
  std::size_t unit = 0;
  std::size_t index = 0;

  bool operator==(const TensorId&) const = default;
};

/// The optimizer that the plan has room for. Each tensor gets two moments, except that with `Sgd`
/// all get one, and with `Muon` the blocks' matrices do.
enum class Algorithm : std::uint8_t { AdamW, Sgd, Muon };

/// How many fp32 values of optimizer state the plan holds for each element of a trained tensor.
inline int moment_count(const TensorSpec& tensor, Algorithm algorithm) {
  const bool by_muon = algorithm == Algorithm::Muon && tensor.is_block_matrix;
  return algorithm == Algorithm::Sgd || by_muon ? 1 : 2;
}

/// How a step updates a group. The first three are PyTorch's classes of those names. With `Own`,
/// you have updated the tensors through `Engine::copy_in`, and the step only counts that.
enum class Rule : std::uint8_t { AdamW, Adam, Sgd, Own };

/// An optimizer's settings for some tensors, for one step. The defaults are PyTorch's for AdamW.
struct Group {
  std::vector<TensorId> tensors;
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  Rule rule = Rule::AdamW;
  bool maximize = false;

  // For `Rule::Sgd`, which keeps its buffer in the first moment.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

/// One of a trained tensor's arrays, as it is stored. A bf16 tensor has an int16 `Remainder`: the
/// bits of its fp32 master are `(weight << 16) + remainder`. The moments may hold any bytes.
enum class Part : std::uint8_t { Weight, Remainder, Gradient, FirstMoment, SecondMoment };

/// The first `bytes` of such an array, whole on one rank.
struct WholeArray {
  TensorId tensor;
  Part part = Part::Weight;
  std::uint64_t bytes = 0;
  void* memory = nullptr;  ///< Your device memory on that rank, and null on the others.
};

/// Every trainable tensor, for a single group.
std::vector<TensorId> trainable_tensors(const ModelSpec& model);

}  // namespace overspill
