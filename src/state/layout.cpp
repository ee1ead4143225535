#include "src/state/layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

/// Sorts the parts, and gives the whole tensor its name and shape.
void join(WholeTensor& whole, const ModelSpec& model) {
  const auto spec_at = [&](TensorId id) -> auto& {
    return model[id.unit].tensors[id.index];
  };
  std::ranges::sort(whole.parts, {},
                    [&](TensorId id) { return spec_at(id).rows.value_or(Rows{}).first; });
  TensorSpec& spec = whole.spec;
  spec.name = spec.stored_name();
  spec.rows.reset();
  std::uint64_t rows = 0;
  for (const TensorId id : whole.parts) {
    const TensorSpec& part = spec_at(id);
    if (!part.rows || part.rows->first != rows || part.shape.empty() || part.shape[0] == 0 ||
        spec.shape.empty() || part.dtype != spec.dtype || part.element_type != spec.element_type ||
        !std::ranges::equal(std::span(part.shape).subspan(1), std::span(spec.shape).subspan(1))) {
      throw ConfigError(fmt::format(
          "'{}' does not continue '{}' at row {}. Declare each row once, in parts that differ only "
          "in their number of rows, and leave the whole tensor out.",
          part.name, spec.name, rows));
    }
    rows += part.shape[0];
    spec.trainable = spec.trainable || part.trainable;
  }
  spec.shape[0] = rows;
}

}  // namespace

Extent Extent::overlap(const Extent& other) const {
  const std::uint64_t start = std::max(first, other.first);
  return {start, std::max(start, std::min(end(), other.end())) - start};
}

std::vector<Extent> Extent::pieces(std::uint64_t size) const {
  std::vector<Extent> result;
  for (std::uint64_t at = first; at < end(); at += size) {
    result.push_back({at, std::min(size, end() - at)});
  }
  return result;
}

std::span<const Member> Flat::members_in(const Extent& part) const {
  const auto first = std::partition_point(members.begin(), members.end(), [&](const Member& m) {
    return m.extent.end() <= part.first;
  });
  return {first, std::partition_point(first, members.end(), [&](const Member& m) {
            return m.extent.first < part.end();
          })};
}

std::vector<WholeTensor> whole_tensors(const ModelSpec& model) {
  std::vector<WholeTensor> wholes;
  std::unordered_map<std::string_view, std::size_t> places;
  for (std::size_t unit = 0; unit < model.size(); ++unit) {
    for (std::size_t index = 0; index < model[unit].tensors.size(); ++index) {
      const TensorSpec& spec = model[unit].tensors[index];
      const auto [place, is_new] = places.try_emplace(spec.stored_name(), wholes.size());
      if (is_new) wholes.push_back({spec, {}});
      wholes[place->second].parts.push_back({unit, index});
    }
  }
  for (WholeTensor& whole : wholes) {
    if (whole.spec.rows || whole.parts.size() > 1) join(whole, model);
  }
  return wholes;
}

Layout::Layout(ModelSpec model, int ranks, Algorithm algorithm)
    : model_(std::move(model)),
      ranks_(ranks),
      unit_flats_(model_.size()),
      unit_trainable_flats_(model_.size()),
      positions_(model_.size()) {
  if (model_.empty()) throw ConfigError("The model has no parameters.");
  std::unordered_set<std::string_view> names;
  for (std::size_t unit = 0; unit < model_.size(); ++unit) {
    if (model_[unit].tensors.empty()) {
      throw ConfigError(fmt::format("Unit '{}' has no tensors. Leave it out.", model_[unit].name));
    }
    for (std::size_t index = 0; index < model_[unit].tensors.size(); ++index) {
      const std::string& name = model_[unit].tensors[index].name;
      if (!names.insert(name).second) {
        throw ConfigError(fmt::format(
            "Two tensors are named '{}'. Give each its own name, and declare a tied one once.",
            name));
      }
      place({unit, index}, algorithm);
    }
  }
  whole_tensors(model_);
  for (Flat& flat : flats_) {
    flat.elements =
        round_up(std::max<std::uint64_t>(flat.elements, 1),
                 scaled(kShardAlignment, size_of(flat.dtype)) * static_cast<std::uint64_t>(ranks));
  }
}

void Layout::place(TensorId id, Algorithm algorithm) {
  const TensorSpec& spec = tensor(id);
  if (size_of(spec.dtype) == 0) {
    throw ConfigError(
        fmt::format("Tensor '{}' has an unknown dtype. Use fp32, bf16 or bytes.", spec.name));
  }
  if (spec.dtype == DType::Bytes && spec.trainable) {
    throw ConfigError(fmt::format(
        "Tensor '{}' is held as bytes, which cannot be trained. Freeze it, or use fp32 or bf16.",
        spec.name));
  }
  const int moments = spec.trainable ? moment_count(spec, algorithm) : 2;
  std::vector<std::size_t>& siblings = unit_flats_[id.unit];
  const auto found = std::find_if(siblings.begin(), siblings.end(), [&](std::size_t other) {
    return flats_[other].dtype == spec.dtype && flats_[other].trainable == spec.trainable &&
           flats_[other].moment_count == moments;
  });
  const std::size_t index = found == siblings.end() ? flats_.size() : *found;
  if (index == flats_.size()) {
    flats_.push_back({id.unit, spec.dtype, spec.trainable, 0, {}, moments});
    siblings.push_back(index);
    if (spec.trainable) unit_trainable_flats_[id.unit].push_back(index);
  }
  Flat& flat = flats_[index];
  positions_[id.unit].push_back({index, flat.members.size()});
  flat.members.push_back({id, {flat.elements, spec.elements()}});
  flat.elements += round_up(spec.elements(), scaled(kTensorAlignment, size_of(spec.dtype)));
}

const UnitSpec& Layout::unit(std::size_t index) const {
  if (index >= model_.size()) {
    throw ConfigError(fmt::format("There is no unit {}: the model has {}.", index, model_.size()));
  }
  return model_[index];
}

const TensorSpec& Layout::tensor(TensorId id) const {
  const UnitSpec& owner = unit(id.unit);
  if (id.index >= owner.tensors.size()) {
    throw ConfigError(fmt::format("There is no tensor {} in unit '{}': it has {}.", id.index,
                                  owner.name, owner.tensors.size()));
  }
  return owner.tensors[id.index];
}

Position Layout::position(TensorId id) const {
  tensor(id);
  return positions_[id.unit][id.index];
}

}  // namespace overspill::detail
