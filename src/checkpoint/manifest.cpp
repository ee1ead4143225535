#include "src/checkpoint/manifest.h"

#include <fmt/core.h>
#include <xxhash.h>
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same checksums, with AVX2 where the CPU has it.
#endif

#include <algorithm>
#include <set>

#include "src/settings/json.h"
#include "src/state/array.h"

namespace overspill::detail {
namespace {

constexpr std::size_t kChecksumDigits = 16;
constexpr const char* kFormatName = "overspill checkpoint";

std::string seal_of(std::string_view rest) {
  return fmt::format("{{\"xxh3\": \"{}\",", checksum_of(std::as_bytes(std::span(rest))));
}

template <typename T, std::size_t Count>
T named(const std::array<T, Count>& values, const Json& name, const char* what) {
  for (const T value : values) {
    if (name == name_of(value)) return value;
  }
  throw Error(fmt::format("it has an unknown {}", what));
}

SavedTensor tensor_from(const Json& entry) {
  SavedTensor tensor{{entry.at("name")}, count_in(entry.at("step")), entry.at("moments")};
  for (const Json& extent : entry.at("shape")) tensor.spec.shape.push_back(count_in(extent));
  tensor.spec.trainable = entry.at("trainable");
  tensor.spec.dtype = named(kEveryDType, entry.at("dtype"), "dtype");
  if (tensor.spec.dtype == DType::Bytes) {
    tensor.spec.element_type = entry.at("element_type");
    if (tensor.has_moments) throw Error("it gives moments to a tensor of bytes");
  }
  tensor.spec.elements();
  return tensor;
}

SavedFile file_from(const Json& entry) {
  SavedFile file{entry.at("name"), count_in(entry.at("bytes")), entry.at("xxh3")};
  if (!is_plain_file_name(file.name)) throw Error("it names a file outside its directory");
  if (file.checksums.size() != (file.bytes + kBlockBytes - 1) / kBlockBytes * kChecksumDigits) {
    throw Error("it does not have one checksum for each block");
  }
  return file;
}

Manifest manifest_from(const Json& contents) {
  const std::uint64_t version = count_in(contents.at("version"));
  if (contents.at("format") != kFormatName || version == 0) throw Error("it is of another format");
  if (version > kFormatVersion) {
    throw NewerFormat(fmt::format("it has format version {}, and this release reads up to {}",
                                  version, kFormatVersion));
  }
  Manifest manifest{count_in(contents.at("saved_at")), {}, {}};
  if (version >= 2) {
    manifest.moments =
        named(std::array{MomentType::Float32, MomentType::BFloat16, MomentType::Int8},
              contents.at("moments"), "type of moments");
  }
  std::set<std::string> names;
  for (const Json& entry : contents.at("tensors")) {
    const std::string& name = manifest.tensors.emplace_back(tensor_from(entry)).spec.name;
    if (!names.insert(name).second) throw Error("it lists a tensor twice");
  }
  for (const Json& entry : contents.at("files")) manifest.files.push_back(file_from(entry));
  if (manifest.files.empty()) throw Error("it lists no file");
  return manifest;
}

}  // namespace

std::string checksum_of(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

bool SavedFile::matches(std::uint64_t block, std::span<const std::byte> contents) const {
  return checksums.compare(block * kChecksumDigits, kChecksumDigits, checksum_of(contents)) == 0;
}

std::string seal_manifest(std::string_view object) {
  return seal_of(object.substr(1)).append(object.substr(1));
}

std::uint64_t Manifest::version() const {
  const auto is_bytes = [](const SavedTensor& tensor) { return tensor.spec.dtype == DType::Bytes; };
  return moments != MomentType::Float32 || std::ranges::any_of(tensors, is_bytes) ? 2 : 1;
}

std::string Manifest::to_text() const {
  std::string text = fmt::format("{{\n\"format\": \"{}\",\n\"version\": {},\n\"saved_at\": {},\n",
                                 kFormatName, version(), saved_at);
  if (version() >= 2) text += fmt::format("\"moments\": \"{}\",\n", name_of(moments));
  const auto list = [&](const char* key, const auto& items, const auto& entry_of) {
    text += fmt::format("\"{}\": [", key);
    for (const auto& item : items) text += "\n  " + entry_of(item).dump() + ",";
    text.replace(text.size() - (items.empty() ? 0 : 1), 1, "\n]");
  };
  list("tensors", tensors, [](const SavedTensor& tensor) {
    Json entry{{"name", tensor.spec.name},
               {"shape", tensor.spec.shape},
               {"dtype", name_of(tensor.spec.dtype)},
               {"trainable", tensor.spec.trainable},
               {"step", tensor.step},
               {"moments", tensor.has_moments}};
    if (tensor.spec.dtype == DType::Bytes) entry["element_type"] = tensor.spec.element_type;
    return entry;
  });
  text += ",\n";
  list("files", files, [](const SavedFile& file) {
    return Json{{"name", file.name}, {"bytes", file.bytes}, {"xxh3", file.checksums}};
  });
  return seal_manifest(text + "\n}\n");
}

Manifest Manifest::parse(std::string_view text) {
  const std::size_t sealed = seal_of("").size();
  if (text.size() < sealed || !text.starts_with(seal_of(text.substr(sealed)))) {
    throw Error("it does not match its checksum");
  }
  try {
    return manifest_from(parse_json(text, kLongestIndex));
  } catch (const Json::exception&) {
    throw Error("a key is missing, or has a value of the wrong kind");
  }
}

Manifest Manifest::read(const std::filesystem::path& directory) {
  const std::filesystem::path path = directory / kManifestName;
  std::error_code error;
  if (!std::filesystem::exists(path, error)) {
    throw CheckpointError(
        fmt::format("'{}' is not a complete checkpoint: it has no {}. Name a directory that a save "
                    "has finished.",
                    directory.string(), kManifestName));
  }
  Manifest manifest;
  try {
    manifest = parse(read_small_file(path, kLongestIndex));
  } catch (const NewerFormat& cause) {
    throw NewerFormat(
        fmt::format("Cannot read '{}': {}. Upgrade Overspill.", path.string(), cause.what()));
  } catch (const Error& cause) {
    throw damaged(path, cause.what());
  }
  for (const SavedFile& file : manifest.files) {
    const std::uint64_t bytes = std::filesystem::file_size(directory / file.name, error);
    if (!error && bytes == file.bytes) continue;
    throw damaged(directory / file.name,
                  error ? error.message()
                        : fmt::format("it has {} bytes and should have {}", bytes, file.bytes));
  }
  return manifest;
}

CheckpointError damaged(const std::filesystem::path& file, std::string_view cause) {
  return CheckpointError{fmt::format(
      "'{}' is damaged or missing: {}. Restore it from a copy, or use an earlier checkpoint.",
      file.string(), cause)};
}

}  // namespace overspill::detail
