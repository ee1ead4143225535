#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "src/checkpoint/block_ring.h"
#include "src/checkpoint/safetensors.h"
#include "src/checkpoint/weight_files.h"
#include "src/settings/json.h"
#include "src/state/array.h"

namespace overspill::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kFileBytes = 5'000'000'000;
constexpr std::uint64_t kChunkBytes = std::uint64_t{16} << 20;

struct File {
  std::vector<std::pair<TensorId, DType>> sources;
  std::vector<NamedTensor> tensors;
  std::uint64_t bytes = 0;
};

std::vector<File> divide(const ModelSpec& model, std::optional<DType> dtype) {
  std::vector<File> files(1);
  // Wider types first, so that every tensor is aligned.
  for (const DType pass : kEveryDType) {
    for (std::size_t unit = 0; unit < model.size(); ++unit) {
      for (std::size_t index = 0; index < model[unit].tensors.size(); ++index) {
        const TensorSpec& spec = model[unit].tensors[index];
        if (dtype.value_or(spec.dtype) != pass) continue;
        const std::uint64_t bytes = spec.elements() * size_of(pass);
        if (files.back().bytes > 0 && files.back().bytes + bytes > kFileBytes) files.emplace_back();
        File& file = files.back();
        file.sources.emplace_back(TensorId{unit, index}, pass);
        file.tensors.push_back(
            {spec.name, {spec_of(element_type(pass)).name, spec.shape, 0, bytes}});
        file.bytes += bytes;
      }
    }
  }
  return files;
}

bool holds_weights(const std::string& name) {
  return name == kWeightsFile || name == kWeightsIndex ||
         (name.starts_with("model-") && name.ends_with(".safetensors") &&
          name.find("-of-") != std::string::npos);
}

std::system_error last_error() {
  return {errno, std::generic_category()};
}

/// Writes under temporary names, so that an earlier export stays whole until this one is. The
/// first error is kept and not thrown, since the writer must go on reading with the other ranks.
class Drafts {
 public:
  Drafts(fs::path directory, bool writes) : directory_(std::move(directory)), writes_(writes) {
    attempt([&] { fs::create_directories(directory_); });
  }

  void append(const std::string& name, std::string_view bytes) {
    attempt([&] {
      const auto mode = names_.insert(name).second ? std::ios::trunc : std::ios::app;
      std::ofstream file(draft(name), std::ios::binary | mode);
      if (!file.write(bytes.data(), std::ssize(bytes)).flush()) throw last_error();
    });
  }

  /// Returns the first error, or nothing.
  std::string commit() {
    attempt([&] {
      for (const std::string& name : names_) {
        if (fsync(OpenFile(draft(name), O_RDONLY).descriptor()) != 0) throw last_error();
      }
      // A loader must never find some old weights beside some new ones.
      for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
        if (holds_weights(entry.path().filename())) fs::remove(entry);
      }
      for (const std::string& name : names_) fs::rename(draft(name), directory_ / name);
    });
    std::error_code ignored;
    for (const std::string& name : names_) fs::remove(draft(name), ignored);
    return error_;
  }

 private:
  fs::path draft(const std::string& name) const { return directory_ / (name + ".part"); }

  template <typename Action>
  void attempt(const Action& action) {
    try {
      if (writes_ && error_.empty()) action();
    } catch (const std::system_error& error) {
      error_ = error.code().message();
    } catch (const IoError& error) {
      error_ = error.what();
    }
  }

  fs::path directory_;
  bool writes_;
  std::set<std::string> names_;
  std::string error_;
};

}  // namespace

void export_weights(const ExportSource& source, const ModelSpec& model, const fs::path& directory,
                    std::optional<DType> dtype) {
  if (dtype) element_type(*dtype);  // Throws for a value that is no dtype.
  const std::vector<File> files = divide(model, dtype);
  Drafts drafts(directory, source.rank == 0);
  Json index;
  std::uint64_t total = 0;
  std::string chunk;
  for (std::size_t number = 0; number < files.size(); ++number) {
    const File& file = files[number];
    const std::string name = files.size() == 1 ? kWeightsFile
                                               : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                             number + 1, files.size());
    drafts.append(name, make_safetensors_header(file.tensors));
    for (std::size_t i = 0; i < file.sources.size(); ++i) {
      const auto& [key, stored] = file.tensors[i];
      const auto [id, type] = file.sources[i];
      for (std::uint64_t at = 0; at < stored.bytes; at += kChunkBytes) {
        chunk.resize(std::min(kChunkBytes, stored.bytes - at));
        source.read(id, type, std::as_writable_bytes(std::span(chunk)), at / size_of(type));
        drafts.append(name, chunk);
      }
      index["weight_map"][key] = name;
    }
    total += file.bytes;
  }
  index["metadata"]["total_size"] = total;
  if (files.size() > 1) drafts.append(kWeightsIndex, index.dump(2));

  std::array<char, 256> error{};
  drafts.commit().copy(error.data(), error.size() - 1);
  source.broadcast(std::as_writable_bytes(std::span(error)));
  if (error[0] != 0) {
    throw IoError(fmt::format("Cannot export to '{}': {}. Export to another directory.",
                              directory.string(), error.data()));
  }
}

}  // namespace overspill::detail
