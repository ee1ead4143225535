#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace overspill::detail {

struct StoredTensor {
  std::string dtype;  ///< As the format spells it, such as "BF16".
  std::vector<std::uint64_t> shape;
  std::uint64_t offset = 0;  ///< From the start of the file.
  std::uint64_t bytes = 0;
};

using StoredTensors = std::map<std::string, StoredTensor>;
using NamedTensor = std::pair<std::string, StoredTensor>;

/// Checks the length that a file starts with, and returns it. Throws Error with the cause.
std::uint64_t checked_header_length(std::uint64_t length, std::uint64_t file_bytes);

/// Checks the JSON after that length. Throws Error with the cause.
StoredTensors parse_safetensors_header(std::string_view text, std::uint64_t file_bytes);

/// Does both. Throws CheckpointError with the file's name.
StoredTensors read_safetensors_header(const std::filesystem::path& file);

/// The start of a file whose data are these tensors, in this order. Their offsets are ignored.
std::string make_safetensors_header(std::span<const NamedTensor> tensors);

}  // namespace overspill::detail
