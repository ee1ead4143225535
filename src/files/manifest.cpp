#include "src/files/manifest.h"

#include <fmt/core.h>
#include <xxhash.h>
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same checksums, with AVX2 where the CPU has it.
#endif

#include <algorithm>
#include <set>

#include "kernels/kernels.h"
#include "src/files/plain_paths.h"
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

void add_run(SavedTensor& tensor, std::uint64_t elements, const Json& entry) {
  const std::uint64_t first = tensor.runs.empty() ? 0 : tensor.runs.back().extent.end();
  tensor.runs.push_back({{first, elements}, count_in(entry.at("step")), entry.at("moments")});
  if (elements > tensor.spec.elements() - first) throw Error("it has a run outside its tensor");
  if (tensor.spec.dtype == DType::Bytes && tensor.runs.back().has_moments) {
    throw Error("it gives moments to a tensor of bytes");
  }
}

SavedTensor tensor_from(const Json& entry) {
  SavedTensor tensor{{entry.at("name")}, {}};
  for (const Json& extent : entry.at("shape")) tensor.spec.shape.push_back(count_in(extent));
  tensor.spec.trainable = entry.at("trainable");
  tensor.spec.dtype = named(kEveryDType, entry.at("dtype"), "dtype");
  if (tensor.spec.dtype == DType::Bytes) tensor.spec.element_type = entry.at("element_type");
  if (entry.contains("runs")) {
    for (const Json& run : entry.at("runs")) add_run(tensor, count_in(run.at("elements")), run);
  } else {
    add_run(tensor, tensor.spec.elements(), entry);
  }
  if (tensor.runs.empty() || tensor.runs.back().extent.end() != tensor.spec.elements()) {
    throw Error("it has a tensor that its runs do not cover");
  }
  if (entry.contains("moment_count")) {
    if (entry.at("moment_count") != 1)
      throw Error("it has a tensor with an unknown count of moments");
    tensor.moment_count = 1;
  }
  return tensor;
}

Json entry_of(const SavedTensor& tensor) {
  Json entry{{"name", tensor.spec.name},
             {"shape", tensor.spec.shape},
             {"dtype", name_of(tensor.spec.dtype)},
             {"trainable", tensor.spec.trainable}};
  if (tensor.spec.dtype == DType::Bytes) entry["element_type"] = tensor.spec.element_type;
  if (tensor.moment_count != 2) entry["moment_count"] = tensor.moment_count;
  for (const auto& [extent, step, has_moments] : tensor.runs) {
    Json& run = tensor.runs.size() == 1
                    ? entry
                    : entry["runs"].emplace_back(Json{{"elements", extent.count}});
    run["step"] = step;
    run["moments"] = has_moments;
  }
  return entry;
}

Json entry_of(const SavedFile& file) {
  return {{"name", file.name}, {"bytes", file.bytes}, {"xxh3", file.checksums}};
}

SavedFile file_from(const Json& entry, bool (*is_inside)(const std::string&)) {
  SavedFile file{entry.at("name"), count_in(entry.at("bytes")), entry.at("xxh3")};
  if (!is_inside(file.name)) throw Error("it names a file outside its directory");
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
    if (manifest.tensors.back().moment_count != 2 && manifest.moments != MomentType::Float32) {
      throw Error("it has a tensor with one compact moment");
    }
  }
  for (const Json& entry : contents.at("files")) {
    manifest.files.push_back(file_from(entry, [](auto& name) { return is_plain_file_name(name); }));
  }
  for (const Json& entry : contents.value("attachments", Json::array())) {
    manifest.attachments.push_back(file_from(entry, is_plain_path));
  }
  if (manifest.files.empty()) throw Error("it lists no file");
  return manifest;
}

}  // namespace

std::string checksum_of(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

void SavedTensor::append(std::uint64_t elements, std::uint64_t step, bool has_moments,
                         MomentType moments) {
  if (runs.empty()) return runs.push_back({{0, elements}, step, has_moments});
  SavedRun& last = runs.back();
  const bool ends_in_a_block =
      has_moments && moments == MomentType::Int8 && last.extent.count % kernels::kMomentBlock != 0;
  if (last.step == step && last.has_moments == has_moments && !ends_in_a_block) {
    last.extent.count += elements;
  } else {
    runs.push_back({{last.extent.end(), elements}, step, has_moments});
  }
}

std::span<const SavedRun> SavedTensor::runs_in(const Extent& part) const {
  if (runs.back().extent.end() == 0) return runs;  // An empty tensor has a step count too.
  const auto first = std::partition_point(runs.begin(), runs.end(), [&](const SavedRun& run) {
    return run.extent.end() <= part.first;
  });
  return {first, std::partition_point(first, runs.end(), [&](const SavedRun& run) {
            return run.extent.first < part.end();
          })};
}

std::uint64_t SavedTensor::step() const {
  return std::ranges::max(runs, {}, &SavedRun::step).step;
}

bool SavedFile::matches(std::uint64_t block, std::span<const std::byte> contents) const {
  return checksums.compare(block * kChecksumDigits, kChecksumDigits, checksum_of(contents)) == 0;
}

std::string seal_manifest(std::string_view object) {
  return seal_of(object.substr(1)).append(object.substr(1));
}

std::uint64_t Manifest::version() const {
  const auto needs_3 = [](auto& each) { return each.runs.size() > 1 || each.moment_count != 2; };
  if (std::ranges::any_of(tensors, needs_3)) return 3;
  const auto is_bytes = [](const SavedTensor& tensor) { return tensor.spec.dtype == DType::Bytes; };
  return moments != MomentType::Float32 || std::ranges::any_of(tensors, is_bytes) ? 2 : 1;
}

std::string Manifest::to_text() const {
  std::string text = fmt::format("{{\n\"format\": \"{}\",\n\"version\": {},\n\"saved_at\": {},\n",
                                 kFormatName, version(), saved_at);
  if (version() >= 2) text += fmt::format("\"moments\": \"{}\",\n", name_of(moments));
  const auto list = [&](const char* key, const auto& items) {
    text += fmt::format("\"{}\": [", key);
    for (const auto& item : items) text += "\n  " + entry_of(item).dump() + ",";
    text.replace(text.size() - (items.empty() ? 0 : 1), 1, "\n]");
  };
  list("tensors", tensors);
  text += ",\n";
  if (!attachments.empty()) {
    list("attachments", attachments);
    text += ",\n";
  }
  list("files", files);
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
