#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "kernels/kernels.h"
#include "offload/region.h"
#include "overspill/error.h"
#include "src/state/layout.h"

namespace overspill::detail {

using offload::Region;

/// How a plane stores its elements. Only some of these are dtypes that a model can have.
enum class ElementType : std::uint8_t { Float32, BFloat16, Int16, UInt16, UInt8, BlockScale };

struct ElementSpec {
  std::size_t width;
  const char* name;  ///< As safetensors spells it.
  std::optional<DType> dtype;
  std::uint64_t shared_by = 1;  ///< How many of a tensor's elements one entry serves.

  /// The bytes that store `elements` elements of a tensor.
  constexpr std::uint64_t bytes(std::uint64_t elements) const {
    return (shared_by == 1 ? elements : round_up(elements, shared_by) / shared_by) * width;
  }
};

constexpr ElementSpec spec_of(ElementType type) {
  switch (type) {
    case ElementType::Float32:
      return {4, "F32", DType::Float32};
    case ElementType::BFloat16:
      return {2, "BF16", DType::BFloat16};
    case ElementType::Int16:
      return {2, "I16", std::nullopt};
    case ElementType::UInt16:
      return {2, "U16", std::nullopt};
    case ElementType::UInt8:
      return {1, "U8", DType::Bytes};
    case ElementType::BlockScale:
      return {sizeof(kernels::BlockScale), "U64", std::nullopt, kernels::kMomentBlock};
  }
  throw Error("Internal error: an unknown element type.");
}

/// The bytes in one element of the safetensors type `name`, or zero if the name is unknown.
constexpr std::size_t width_of_type(std::string_view name) {
  if (name == "F64" || name == "I64" || name == "U64" || name == "C64") return 8;
  if (name == "F32" || name == "I32" || name == "U32") return 4;
  if (name == "F16" || name == "BF16" || name == "I16" || name == "U16") return 2;
  return name == "I8" || name == "U8" || name == "BOOL" || name.starts_with("F8_") ? 1 : 0;
}

/// Widest first.
inline constexpr std::array kEveryDType{DType::Float32, DType::BFloat16, DType::Bytes};
static_assert(size_of(static_cast<DType>(kEveryDType.size())) == 0, "A dtype is missing above.");

/// Throws ConfigError if `dtype` was cast from a number that is not a DType.
constexpr ElementType element_type(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return ElementType::Float32;
    case DType::BFloat16:
      return ElementType::BFloat16;
    case DType::Bytes:
      return ElementType::UInt8;
  }
  throw ConfigError("A dtype is not DType::Float32, BFloat16 or Bytes. Use one of those.");
}

/// A region, read as elements.
struct Array {
  Region region;
  ElementType type = ElementType::Float32;

  std::size_t width() const { return spec_of(type).width; }
  std::uint64_t bytes_of(std::uint64_t elements) const { return spec_of(type).bytes(elements); }
  std::uint64_t size() const { return region.bytes / width() * spec_of(type).shared_by; }
  bool empty() const { return region.empty(); }
  Tier tier() const { return region.tier; }

  /// For arrays that kernels and collectives compute with.
  DType dtype() const { return spec_of(type).dtype.value(); }

  Array operator[](const Extent& part) const {
    return {region.slice(bytes_of(part.first), bytes_of(part.count)), type};
  }
};

}  // namespace overspill::detail
