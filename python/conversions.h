#pragma once

// What the parts of the module share. Addresses and streams cross as integers.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "overspill/overspill.h"

namespace nb = nanobind;

namespace overspill::python {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Address = std::uintptr_t;
using HostBytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ShortTensorRow = std::tuple<std::string, std::vector<std::uint64_t>, DType, bool>;
using TensorRow = std::tuple<std::string, std::vector<std::uint64_t>, DType, bool, std::string>;
/// A `TensorRow`, and then the fields of `Rows`.
using PartRow = std::tuple<std::string, std::vector<std::uint64_t>, DType, bool, std::string,
                           std::string, std::uint64_t>;
using TensorRows = std::vector<std::variant<TensorRow, ShortTensorRow, PartRow>>;
/// The longer form also has the indexes of the tensors that are `is_block_matrix`.
using UnitRow = std::variant<std::tuple<std::string, TensorRows, std::vector<std::size_t>>,
                             std::pair<std::string, TensorRows>>;

template <typename Call>
auto unlocked(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

inline std::span<std::byte> bytes_of(const HostBytes& array) {
  return std::as_writable_bytes(std::span(array.data(), array.size()));
}

inline nb::bytes as_bytes(const std::string& text) {
  return nb::bytes(text.data(), text.size());
}

template <typename Row>
TensorSpec tensor_of(const Row& row) {
  return std::apply([](const auto&... fields) { return TensorSpec{fields...}; }, row);
}

inline TensorSpec tensor_of(const PartRow& row) {
  const auto& [name, shape, dtype, trainable, element_type, of, first] = row;
  return {name, shape, dtype, trainable, element_type, Rows{of, first}};
}

inline ModelSpec model_of(const std::vector<UnitRow>& rows) {
  ModelSpec model;
  for (const UnitRow& given : rows) {
    UnitSpec& unit = model.emplace_back();
    std::visit(
        [&](const auto& fields) {
          unit.name = std::get<0>(fields);
          for (const auto& tensor : std::get<1>(fields)) {
            unit.tensors.push_back(std::visit([](auto& row) { return tensor_of(row); }, tensor));
          }
        },
        given);
    if (const auto* marked = std::get_if<0>(&given)) {
      for (const std::size_t index : std::get<2>(*marked))
        unit.tensors.at(index).is_block_matrix = true;
    }
  }
  return model;
}

inline nb::dict by_tier(const TierBytes& bytes) {
  nb::dict result;
  for (const Tier tier : kTiers) result[name_of(tier)] = bytes[tier];
  return result;
}

void bind_ctrl_c(nb::module_& m);
void bind_dictionaries(nb::module_& m);
void bind_engine(nb::module_& m);
void bind_planning(nb::module_& m);

}  // namespace overspill::python
