#include "src/checkpoint/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

using Json = nlohmann::json;

constexpr std::uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr int kDeepestNesting = 8;
constexpr std::size_t kHeaderAlignment = 4096;

std::uint64_t count_of(const Json& value) {
  if (!value.is_number_unsigned()) throw Error("a size is not a whole number");
  return value.get<std::uint64_t>();
}

StoredTensor read_entry(const Json& entry, std::uint64_t data_start) {
  StoredTensor tensor{entry.at("dtype").get<std::string>(), {}, 0, 0};
  for (const Json& extent : entry.at("shape")) tensor.shape.push_back(count_of(extent));
  const std::uint64_t begin = count_of(entry.at("data_offsets").at(0));
  const std::uint64_t end = count_of(entry.at("data_offsets").at(1));
  if (end < begin || end >> 62 != 0) throw Error("a tensor's offsets make no sense");
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;
  return tensor;
}

std::map<std::string, StoredTensor> parse(const std::filesystem::path& path) {
  const std::uint64_t size = std::filesystem::file_size(path);
  std::ifstream file(path, std::ios::binary);
  std::uint64_t length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), sizeof length) || length > kLongestHeader ||
      length > size - sizeof length) {
    throw Error("it does not start with a header");
  }
  std::string text(length, 0);
  file.read(text.data(), static_cast<std::streamsize>(length));
  const Json header = Json::parse(text, [](int depth, auto, auto&) {
    if (depth > kDeepestNesting) throw Error("its header is nested too deeply");
    return true;
  });

  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  std::uint64_t covered = sizeof length + length;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const StoredTensor& tensor = tensors[name] = read_entry(entry, covered);
    ranges.emplace_back(tensor.offset, tensor.bytes);
  }
  std::sort(ranges.begin(), ranges.end());
  for (const auto& [offset, bytes] : ranges) {
    if (offset != covered) throw Error("its tensors overlap or leave a gap");
    covered += bytes;
  }
  if (covered != size)
    throw Error(fmt::format("it has {} bytes and should have {}", size, covered));
  return tensors;
}

}  // namespace

std::map<std::string, StoredTensor> read_safetensors_header(const std::filesystem::path& file) {
  try {
    return parse(file);
  } catch (const std::exception& error) {
    throw CheckpointError(
        fmt::format("'{}' is not a whole safetensors file: {}. Copy or download it again.",
                    file.string(), error.what()));
  }
}

std::string make_safetensors_header(std::span<const std::pair<std::string, StoredTensor>> tensors) {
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
