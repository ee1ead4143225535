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

/// Reads and checks a file's header. Throws CheckpointError with the file's name.
std::map<std::string, StoredTensor> read_safetensors_header(const std::filesystem::path& file);

/// The start of a file whose data are these tensors, in this order. Their offsets are ignored.
std::string make_safetensors_header(std::span<const std::pair<std::string, StoredTensor>> tensors);

}  // namespace overspill::detail
