#include "src/checkpoint/stored_state.h"

#include <fmt/core.h>

#include "src/state/field_reader.h"

namespace overspill::detail {

StoredState::StoredState(std::filesystem::path directory, const FileIo& io)
    : directory_(std::move(directory)),
      manifest_(Manifest::read(directory_)),
      reader_(io, directory_, manifest_.files) {
  for (const SavedTensor& saved : manifest_.tensors) tensors_[saved.spec.name] = &saved;
  for (std::size_t file = 0; file < manifest_.files.size(); ++file) index(file);
  std::vector<FileRange> ranges;
  for (const SavedTensor& saved : manifest_.tensors) {
    for (const SavedRun& run : saved.runs) {
      for (const auto& typed : saved_planes_of(saved.spec.dtype, run.has_moments, manifest_.moments,
                                               saved.moment_count)) {
        locate(saved, typed.plane, run.extent, ranges);
      }
    }
  }
  add_current_names();
}

void StoredState::index(std::size_t file) {
  const SavedFile& record = manifest_.files[file];
  try {
    std::uint64_t length = 0;
    checked_header_length(length, record.bytes);
    reader_.begin({{file, 0, sizeof length}});
    reader_.fill(std::as_writable_bytes(std::span(&length, 1)));
    const std::string header =
        reader_.text({file, sizeof length, checked_header_length(length, record.bytes)});
    for (const auto& [key, stored] : parse_safetensors_header(header, record.bytes)) {
      add_piece(file, key, stored);
    }
  } catch (const CheckpointError&) {
    throw;
  } catch (const IoError&) {
    throw;
  } catch (const InterruptedError&) {
    throw;
  } catch (const Error& cause) {
    throw damaged(directory_ / record.name, cause.what());
  }
}

void StoredState::add_piece(std::size_t file, const std::string& key, const StoredTensor& stored) {
  const FileRange range{file, stored.offset, stored.bytes};
  if (key == kSharedExtra || key == kOwnExtra) {
    extras_[{file, key}] = range;
    return;
  }
  const std::size_t number = key.find(':') + 1;
  const std::uint64_t first = std::strtoull(key.c_str() + number, nullptr, 10);
  const auto found = tensors_.find(key.substr(key.find(':', number) + 1));
  if (found != tensors_.end() && first < found->second->spec.elements()) {
    const TensorSpec& spec = found->second->spec;
    const Extent run = found->second->runs_in({first, 1}).front().extent;
    for (const TypedPlane& typed : saved_planes_of(spec.dtype, true, manifest_.moments)) {
      if (key == piece_name(typed.plane, first, spec.name) &&
          stored.dtype == spec_of(typed.type).name && stored.bytes % typed.width() == 0 &&
          (first - run.first) % spec_of(typed.type).shared_by == 0 &&
          pieces_[{spec.name, typed.plane}].emplace(first, range).second) {
        return;
      }
    }
  }
  throw Error(fmt::format("'{:.200}' in it does not fit the manifest", key));
}

const SavedTensor& StoredState::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return *found->second;
  throw CheckpointError(fmt::format(
      "'{}' has no tensor '{}'. Use the model that it was saved from.", directory_.string(), name));
}

void StoredState::locate(const SavedTensor& tensor, Plane plane, Extent part,
                         std::vector<FileRange>& ranges) const {
  const ElementSpec type =
      spec_of(spec_of(plane).type({tensor.spec.dtype, true, {}, manifest_.moments}).value());
  if (part.count == 0) return;
  const Extent run = tensor.runs_in(part).front().extent;
  if (const auto found = pieces_.find({tensor.spec.name, plane}); found != pieces_.end()) {
    for (const auto& [first, piece] : found->second) {
      const Extent common = part.overlap({first, piece.bytes / type.width * type.shared_by});
      // The last scale of an earlier run seems to reach into this one.
      if (first < run.first || common.count == 0 || common.first != part.first) continue;
      ranges.push_back(
          {piece.file, piece.offset + type.bytes(common.first - first), type.bytes(common.count)});
      part = {common.end(), part.count - common.count};
    }
  }
  if (part.count == 0) return;
  throw damaged(directory_ / kManifestName,
                fmt::format("no file has the {} of '{}' from element {} on", spec_of(plane).name,
                            tensor.spec.name, part.first));
}

void StoredState::copy(const SavedTensor& tensor, Plane plane, const Extent& part, void* out) {
  std::vector<FileRange> ranges;
  locate(tensor, plane, part, ranges);
  reader_.begin(ranges);
  reader_.fill({static_cast<std::byte*>(out), total_bytes(ranges)});
}

void StoredState::read(const SavedTensor& tensor, Field field, DType dtype, const Extent& part,
                       std::byte* out) {
  for (const SavedRun& run : tensor.runs_in(part)) {
    const Extent common = part.overlap(run.extent);
    read_field(field,
               {tensor.spec.dtype, run.has_moments, {}, manifest_.moments, tensor.moment_count},
               {common.first - run.extent.first, common.count}, dtype,
               out + (common.first - part.first) * size_of(dtype),
               [&](Plane plane, const Extent& chunk, void* values) {
                 copy(tensor, plane, {run.extent.first + chunk.first, chunk.count}, values);
               });
  }
}

std::optional<std::string> StoredState::extra(std::size_t rank, const char* name) {
  const auto found = extras_.find({rank, name});
  return found == extras_.end() ? std::nullopt : std::optional(reader_.text(found->second));
}

std::vector<FileRange> StoredState::everything() const {
  std::vector<FileRange> ranges;
  for (const SavedFile& file : manifest_.files) ranges.push_back({ranges.size(), 0, file.bytes});
  return ranges;
}

void StoredState::verify(const std::vector<FileRange>& ranges, const Progress& progress) {
  const std::uint64_t total = total_bytes(ranges);
  reader_.begin(ranges);
  for (std::uint64_t done = 0; done < total;) {
    done += reader_.next(total).size();
    if (progress) progress(done, total);
  }
}

std::uint64_t total_bytes(const std::vector<FileRange>& ranges) {
  std::uint64_t total = 0;
  for (const FileRange& range : ranges) total += range.bytes;
  return total;
}

}  // namespace overspill::detail
