#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <set>

#include "kernels/element.h"
#include "src/files/plain_paths.h"
#include "src/files/safetensors.h"
#include "src/settings/json.h"
#include "src/state/array.h"
#include "src/state/layout.h"
#include "src/weights/weight_files.h"

namespace overspill::detail {
namespace {

namespace fs = std::filesystem;

struct Located {
  fs::path file;
  StoredTensor stored;
  DType dtype = DType::Float32;  ///< The model's.
  std::uint64_t first = 0;       ///< Where the model's tensor starts, if it is a part of this one.
};

std::set<fs::path> files_of(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_regular_file(path, ignored)) return {path};
  if (fs::exists(path / kWeightsFile, ignored)) return {path / kWeightsFile};
  if (!fs::exists(path / kWeightsIndex, ignored)) {
    throw CheckpointError(fmt::format("'{}' is neither a file nor a directory with {} or {}.",
                                      path.string(), kWeightsFile, kWeightsIndex));
  }
  std::set<fs::path> files;
  try {
    const Json contents =
        parse_json(read_small_file(path / kWeightsIndex, kLongestIndex), kLongestIndex);
    for (const auto& name : contents.at("weight_map")) {
      const auto file = name.get<std::string>();
      if (!is_plain_file_name(file)) throw Error("it names a file outside its directory");
      files.insert(path / file);
    }
  } catch (const std::exception& error) {
    throw CheckpointError(
        fmt::format("'{}' is damaged: {}.", (path / kWeightsIndex).string(), error.what()));
  }
  return files;
}

/// Returns the bytes of one element, or zero for a type that cannot be converted.
std::size_t width_of(const std::string& dtype) {
  return dtype == "F32" || dtype == "BF16" || dtype == "F16" ? width_of_type(dtype) : 0;
}

float from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f;
  const int fraction = bits & 0x3ff;
  float value = fraction == 0 ? INFINITY : NAN;
  if (exponent < 0x1f) {
    value = std::ldexp(static_cast<float>(exponent == 0 ? fraction * 2 : fraction + 0x400),
                       exponent - 25);
  }
  return (bits & 0x8000) != 0 ? -value : value;
}

void read_converted(const Located& tensor, std::uint64_t first, std::span<std::byte> out) {
  const bool as_bytes = tensor.dtype == DType::Bytes;
  const std::size_t width = as_bytes ? 1 : width_of(tensor.stored.dtype);
  const std::size_t count = out.size() / size_of(tensor.dtype);
  const bool half = tensor.stored.dtype == "F16";
  const bool as_is = as_bytes || tensor.stored.dtype == spec_of(element_type(tensor.dtype)).name;
  std::vector<std::byte> raw(as_is ? 0 : count * width);
  std::ifstream file(tensor.file, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(tensor.stored.offset + first * width));
  if (!file.read(reinterpret_cast<char*>(as_is ? out.data() : raw.data()),
                 static_cast<std::streamsize>(count * width))) {
    throw IoError(fmt::format("Cannot read '{}'. Check the drive.", tensor.file.string()));
  }
  if (as_is) return;
  kernels::with_type(tensor.dtype, [&](auto element) {
    for (std::size_t i = 0; i < count; ++i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &raw[i * width], width);
      const float value = half ? from_half(static_cast<std::uint16_t>(bits))
                               : kernels::from_bits(width == 2 ? bits << 16 : bits);
      kernels::narrow(value, element);
      std::memcpy(&out[i * sizeof element], &element, sizeof element);
    }
  });
}

Located locate(const TensorSpec& spec, const std::map<std::string, Located>& stored,
               const fs::path& path) {
  const auto found = stored.find(spec.name);
  if (found == stored.end()) {
    throw CheckpointError(fmt::format("'{}' has no tensor '{}'. Name the tensors as the files do.",
                                      path.string(), spec.name));
  }
  const fs::path& file = found->second.file;
  const StoredTensor& tensor = found->second.stored;
  const bool as_bytes = spec.dtype == DType::Bytes;
  std::size_t width = width_of(tensor.dtype);
  if (as_bytes) width = tensor.dtype == spec.element_type ? 1 : 0;
  if (tensor.shape != spec.shape || width == 0 || tensor.bytes != spec.elements() * width) {
    throw CheckpointError(fmt::format(
        "'{}' holds '{}' as {} [{}] in {} bytes. The model needs [{}], in {}.", file.string(),
        spec.name, tensor.dtype, fmt::join(tensor.shape, ", "), tensor.bytes,
        fmt::join(spec.shape, ", "), as_bytes ? spec.element_type : "F32, BF16 or F16"));
  }
  return {file, tensor, spec.dtype};
}

}  // namespace

WeightSource open_weights(const fs::path& path, const ModelSpec& model) {
  std::map<std::string, Located> stored;
  for (const fs::path& file : files_of(path)) {
    for (auto& [name, tensor] : read_safetensors_header(file))
      stored[name] = {file, std::move(tensor)};
  }
  std::vector<std::vector<Located>> places;
  places.reserve(model.size());
  for (const UnitSpec& unit : model) places.emplace_back(unit.tensors.size());
  for (const auto& [spec, parts] : whole_tensors(model)) {
    for (const auto& [unit, index] : parts) {
      places[unit][index] = locate(spec, stored, path);
      places[unit][index].first = model[unit].tensors[index].stored_offset();
    }
  }
  return [places = std::move(places)](TensorId id, std::uint64_t first, std::span<std::byte> out) {
    const Located& tensor = places[id.unit][id.index];
    read_converted(tensor, tensor.first + first, out);
  };
}

}  // namespace overspill::detail
