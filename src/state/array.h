#pragma once

#include <array>
#include <optional>

#include "offload/region.h"
#include "overspill/error.h"
#include "src/state/layout.h"

namespace overspill::detail {

using offload::Region;

/// How a plane stores its elements. Only some of these are dtypes that a model can have.
enum class ElementType : std::uint8_t { Float32, BFloat16, Int16 };

struct ElementSpec {
  std::size_t width;
  const char* name;  ///< As safetensors spells it.
  std::optional<DType> dtype;
};

constexpr ElementSpec spec_of(ElementType type) {
  switch (type) {
    case ElementType::Float32:
      return {4, "F32", DType::Float32};
    case ElementType::BFloat16:
      return {2, "BF16", DType::BFloat16};
    case ElementType::Int16:
      return {2, "I16", std::nullopt};
  }
  throw Error("Internal error: an unknown element type.");
}

/// Widest first.
inline constexpr std::array kEveryDType{DType::Float32, DType::BFloat16};
static_assert(size_of(static_cast<DType>(kEveryDType.size())) == 0, "A dtype is missing above.");

/// Throws ConfigError for a number that was cast to a dtype and is none.
constexpr ElementType element_type(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return ElementType::Float32;
    case DType::BFloat16:
      return ElementType::BFloat16;
  }
  throw ConfigError("A dtype is neither DType::Float32 nor DType::BFloat16. Use one of those.");
}

/// A region, read as elements.
struct Array {
  Region region;
  ElementType type = ElementType::Float32;

  std::size_t width() const { return spec_of(type).width; }
  std::uint64_t size() const { return region.bytes / width(); }
  bool empty() const { return region.empty(); }
  Tier tier() const { return region.tier; }

  /// For arrays that kernels and collectives compute with.
  DType dtype() const { return spec_of(type).dtype.value(); }

  Array operator[](const Extent& part) const {
    return {region.slice(part.first * width(), part.count * width()), type};
  }
};

}  // namespace overspill::detail
