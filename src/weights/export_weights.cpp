#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <utility>

#include "src/files/block_ring.h"
#include "src/files/safetensors.h"
#include "src/settings/json.h"
#include "src/state/array.h"
#include "src/state/layout.h"
#include "src/weights/weight_files.h"

namespace overspill::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kChunkElements = std::uint64_t{4} << 20;
constexpr std::string_view kUnfinished = ".unfinished-";

using Tensors = std::vector<const ExportTensor*>;

std::uint64_t elements_of(const ExportTensor& tensor) {
  return std::accumulate(tensor.shape.begin(), tensor.shape.end(), std::uint64_t{1},
                         std::multiplies());
}

std::uint64_t bytes_of(const ExportTensor& tensor) {
  return elements_of(tensor) * tensor.element_bytes;
}

std::vector<Tensors> divide(const std::vector<ExportTensor>& tensors, std::uint64_t file_bytes) {
  std::vector<Tensors> files(1);
  std::uint64_t filled = 0;
  for (const ExportTensor& tensor : tensors) {
    if (filled > 0 && filled + bytes_of(tensor) > file_bytes) {
      files.emplace_back();
      filled = 0;
    }
    files.back().push_back(&tensor);
    filled += bytes_of(tensor);
  }
  return files;
}

bool holds_weights(const fs::path& file) {
  const std::string name = file.filename();
  return name == kWeightsFile || name == kWeightsIndex ||
         (name.starts_with("model-") && name.ends_with(".safetensors") &&
          name.find("-of-") != std::string::npos);
}

std::system_error last_error() {
  return {errno, std::generic_category()};
}

/// A hidden folder for rank 0's new files, so that an earlier export stays whole until this one
/// is. It keeps its first error for `share_error`, since the other ranks need rank 0 to read on.
class Draft {
 public:
  Draft(const Export& contents, fs::path directory)
      : contents_(contents), directory_(std::move(directory)) {
    attempt([&] {
      fs::create_directories(directory_);
      for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
        if (entry.path().filename().string().starts_with(kUnfinished)) discard(entry);
      }
      std::string pattern = directory_ / fmt::format("{}XXXXXX", kUnfinished);
      if (mkdtemp(pattern.data()) == nullptr) throw last_error();
      folder_ = pattern;
    });
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!folder_.empty()) discard(folder_);
  }

  void add_files() {
    if (contents_.add_files) attempt([&] { contents_.add_files(folder_); });
  }

  void start(const std::string& name, std::string_view bytes) {
    name_ = name;
    attempt([&] {
      fs::create_directories((folder_ / name).parent_path());
      file_ = std::ofstream(folder_ / name, std::ios::binary);
    });
    append(bytes);
  }

  void append(std::string_view bytes) {
    attempt([&] {
      if (file_.write(bytes.data(), std::ssize(bytes)).flush()) return;
      throw IoError(fmt::format("'{}': {}", name_, last_error().code().message()));
    });
  }

  void commit() {
    file_.close();
    attempt([&] {
      std::vector<fs::path> names;
      for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder_)) {
        if (!entry.is_regular_file()) continue;
        if (fsync(OpenFile(entry.path(), O_RDONLY).descriptor()) != 0) throw last_error();
        names.push_back(entry.path().lexically_relative(folder_));
      }
      std::ranges::sort(names);  // The index comes after the files that it lists.
      // A loader must never find some old weights beside some new ones.
      if (std::ranges::any_of(names, holds_weights)) {
        // A single file is replaced by its rename, so a kill leaves the old one or the new one.
        const bool is_single = std::ranges::count(names, fs::path(kWeightsFile)) > 0;
        fs::remove(directory_ / kWeightsIndex);
        for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
          if (is_single && entry.path().filename() == kWeightsFile) continue;
          // Move the old files aside and delete them later. Deleting large files takes seconds, in
          // which the directory would hold no model.
          const std::string aside = "replaced-" + entry.path().filename().string();
          if (holds_weights(entry)) fs::rename(entry, folder_ / aside);
        }
      }
      for (const fs::path& name : names) {
        fs::create_directories((directory_ / name).parent_path());
        fs::rename(folder_ / name, directory_ / name);
      }
    });
    // Delete the draft now and not in the destructor, since the other ranks may look at the
    // directory as soon as they hear that the export has ended.
    if (!folder_.empty()) discard(std::exchange(folder_, {}));
  }

  /// Every rank calls it, and throws if rank 0 has failed.
  void share_error() const {
    std::array<char, 1024> error{};
    error_.copy(error.data(), error.size() - 1);
    if (contents_.broadcast) contents_.broadcast(std::as_writable_bytes(std::span(error)));
    if (error[0] != 0) {
      throw IoError(
          fmt::format("Cannot export to '{}': {}. Make room there, or export to another directory.",
                      directory_.string(), error.data()));
    }
  }

 private:
  static void discard(const fs::path& folder) {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  template <typename Action>
  void attempt(const Action& action) {
    try {
      if (contents_.rank == 0 && error_.empty()) action();
    } catch (const std::system_error& error) {
      error_ = error.code().message();
    } catch (const IoError& error) {
      error_ = error.what();
    }
  }

  const Export& contents_;
  fs::path directory_;
  fs::path folder_;
  std::string name_;
  std::ofstream file_;
  std::string error_;
};

void write_file(Draft& draft, const std::string& name, Tensors tensors) {
  // Wider types come first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), &ExportTensor::element_bytes);
  std::vector<NamedTensor> header;
  for (const ExportTensor* tensor : tensors) {
    header.push_back({tensor->name, {tensor->type, tensor->shape, 0, bytes_of(*tensor)}});
  }
  draft.start(name, make_safetensors_header(header));
  std::string chunk;
  for (const ExportTensor* tensor : tensors) {
    const std::uint64_t elements = elements_of(*tensor);
    for (std::uint64_t first = 0; first < elements; first += kChunkElements) {
      chunk.resize(std::min(kChunkElements, elements - first) * tensor->element_bytes);
      tensor->read(std::as_writable_bytes(std::span(chunk)), first);
      draft.append(chunk);
    }
  }
}

void write_with_index(Draft& draft, const std::vector<Tensors>& files) {
  Json index;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    write_file(draft, name, files[i]);
    for (const ExportTensor* tensor : files[i]) {
      index["weight_map"][tensor->name] = name;
      total += bytes_of(*tensor);
    }
  }
  index["metadata"]["total_size"] = total;
  draft.start(kWeightsIndex, index.dump(2));
}

}  // namespace

void export_weights(const ExportSource& source, const ModelSpec& model, const fs::path& directory,
                    std::optional<DType> dtype) {
  if (dtype && element_type(*dtype) == ElementType::UInt8) {
    throw ConfigError("Weights cannot be converted to bytes. Export them as fp32 or bf16.");
  }
  Export contents;
  contents.rank = source.rank;
  contents.broadcast = source.broadcast;
  std::vector<ExportTensor>& tensors = contents.files[kWeightsFile];
  for (const WholeTensor& whole : whole_tensors(model)) {
    const TensorSpec& spec = whole.spec;
    const bool as_bytes = spec.dtype == DType::Bytes;
    const DType type = as_bytes ? DType::Bytes : dtype.value_or(spec.dtype);
    const std::string name = as_bytes ? spec.element_type : spec_of(element_type(type)).name;
    const std::size_t width = width_of_type(name);
    const auto read = [=, &source, &model](std::span<std::byte> out, std::uint64_t first) {
      const std::size_t size = size_of(type);
      const Extent wanted{first * width / size, out.size() / size};
      for (const TensorId id : whole.parts) {
        const TensorSpec& part = model[id.unit].tensors[id.index];
        const Extent common = wanted.overlap({part.stored_offset(), part.elements()});
        if (common.count == 0) continue;
        source.read(id, type,
                    out.subspan((common.first - wanted.first) * size, common.count * size),
                    common.first - part.stored_offset());
      }
    };
    tensors.push_back({spec.name, name, width, spec.shape, read});
  }
  write_export(contents, directory);
}

}  // namespace overspill::detail

namespace overspill {

void write_export(const Export& contents, const std::filesystem::path& directory) {
  detail::Draft draft(contents, directory);
  draft.add_files();
  draft.share_error();  // Before the long part, too.
  for (const auto& [name, tensors] : contents.files) {
    const std::vector<detail::Tensors> parts =
        detail::divide(tensors, name == detail::kWeightsFile ? contents.file_bytes : UINT64_MAX);
    if (parts.size() == 1) {
      detail::write_file(draft, name, parts.front());
    } else {
      detail::write_with_index(draft, parts);
    }
  }
  draft.commit();
  draft.share_error();
}

}  // namespace overspill
