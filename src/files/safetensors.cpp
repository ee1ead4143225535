#include "src/files/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

#include "overspill/error.h"
#include "src/settings/json.h"

namespace overspill::detail {
namespace {

constexpr std::size_t kHeaderAlignment = 4096;

StoredTensor read_entry(const Json& entry, std::uint64_t data_start) {
  StoredTensor tensor{entry.at("dtype").get<std::string>(), {}, 0, 0};
  for (const Json& extent : entry.at("shape")) tensor.shape.push_back(count_in(extent));
  const std::uint64_t begin = count_in(entry.at("data_offsets").at(0));
  const std::uint64_t end = count_in(entry.at("data_offsets").at(1));
  if (end < begin) throw Error("a tensor's offsets make no sense");
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;
  return tensor;
}

}  // namespace

std::uint64_t checked_header_length(std::uint64_t length, std::uint64_t file_bytes) {
  if (length > kLongestIndex || length + sizeof length > file_bytes) {
    throw Error("it does not start with a header of at most 100 MB");
  }
  return length;
}

StoredTensors parse_safetensors_header(std::string_view text, std::uint64_t file_bytes) {
  const Json header = parse_json(text, kLongestIndex);
  StoredTensors tensors;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  std::uint64_t covered = sizeof(std::uint64_t) + text.size();
  try {
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == "__metadata__") continue;
      const StoredTensor& tensor = tensors[name] = read_entry(entry, covered);
      ranges.emplace_back(tensor.offset, tensor.bytes);
    }
  } catch (const Json::exception&) {
    throw Error("its header does not list tensors");
  }
  std::sort(ranges.begin(), ranges.end());
  for (const auto& [offset, bytes] : ranges) {
    if (offset != covered) throw Error("its tensors overlap or leave a gap");
    covered += bytes;
  }
  if (covered != file_bytes) {
    throw Error(fmt::format("it has {} bytes and should have {}", file_bytes, covered));
  }
  return tensors;
}

StoredTensors read_safetensors_header(const std::filesystem::path& file) {
  try {
    const std::uint64_t size = std::filesystem::file_size(file);
    std::ifstream stream(file, std::ios::binary);
    std::uint64_t length = 0;
    stream.read(reinterpret_cast<char*>(&length), sizeof length);
    std::string text(checked_header_length(length, size), 0);
    stream.read(text.data(), std::ssize(text));
    return parse_safetensors_header(text, size);
  } catch (const std::runtime_error& error) {
    throw CheckpointError(
        fmt::format("'{}' is not a whole safetensors file: {}. Copy or download it again.",
                    file.string(), error.what()));
  }
}

std::string make_safetensors_header(std::span<const NamedTensor> tensors) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string text = header.dump();
  std::uint64_t length = text.size();
  length += (kHeaderAlignment - (sizeof length + length) % kHeaderAlignment) % kHeaderAlignment;
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace overspill::detail
