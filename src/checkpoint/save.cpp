#include <algorithm>
#include <utility>

#include "src/checkpoint/directory.h"
#include "src/checkpoint/save_and_load.h"
#include "src/files/block_writer.h"
#include "src/files/pieces.h"
#include "src/files/safetensors.h"

namespace overspill::detail {
namespace {

/// One rank's file: its share of every plane, and then its extras.
class RankFile {
 public:
  RankFile(LiveState& state, const Extras& extras) : state_(state) {
    std::vector<bool> moments;
    for (std::size_t flat = 0; flat < state_.layout().flats().size(); ++flat) {
      moments.push_back(state_.has_moments(flat));
    }
    planes_ = planes_in_file_order(state_, moments);
    if (state_.rank() == 0) extras_.emplace_back(kSharedExtra, extras.shared);
    if (extras.own) extras_.emplace_back(kOwnExtra, *extras.own);

    std::vector<NamedTensor> tensors;
    for (const FlatPlane& at : planes_) list_pieces(at, tensors);
    for (const auto& [name, text] : extras_) {
      tensors.push_back({name, {"U8", {text.size()}, 0, text.size()}});
    }
    header_ = make_safetensors_header(tensors);
    bytes_ = header_.size();
    for (const auto& [name, tensor] : tensors) bytes_ += tensor.bytes;
  }

  std::uint64_t bytes() const { return bytes_; }

  SavedFile write(BlockRing& ring, const std::filesystem::path& path, const Progress& progress) {
    BlockWriter writer(ring, path, bytes_);
    writer.append(header_);
    std::vector<LiveState::Scan> scans;
    for (const FlatPlane& at : planes_) {
      const auto append = [&](const Extent& tile, auto values) {
        for (const Member& member : state_.layout().flat(at.flat).members_in(tile)) {
          const Extent part = tile.overlap(member.extent);
          writer.append(values.subspan(at.plane.bytes_of(part.first - tile.first),
                                       at.plane.bytes_of(part.count)));
        }
        if (progress) progress(std::min(writer.appended(), bytes_ - 1), bytes_);
      };
      scans.push_back({at, share_of(at.flat), append});
    }
    state_.scan(scans);
    for (const auto& [name, text] : extras_) writer.append(text);
    SavedFile record = writer.finish();
    if (progress) progress(bytes_, bytes_);
    return record;
  }

 private:
  /// The part of a flat that this rank writes. Even at stage 0, where all hold all, it is a shard.
  Extent share_of(std::size_t flat) const {
    const std::uint64_t count = state_.layout().flat(flat).elements / state_.layout().ranks();
    return {count * static_cast<std::uint64_t>(state_.rank()), count};
  }

  void list_pieces(const FlatPlane& at, std::vector<NamedTensor>& tensors) const {
    const Flat& flat = state_.layout().flat(at.flat);
    for (const auto& [id, extent] : flat.members) {
      const Extent part = share_of(at.flat).overlap(extent);
      if (part.count == 0) continue;
      const std::uint64_t bytes = at.plane.bytes_of(part.count);
      const TensorSpec& spec = state_.layout().tensor(id);
      const std::uint64_t first = spec.stored_offset() + part.first - extent.first;
      tensors.push_back({piece_name(at.plane.plane, first, spec.stored_name()),
                         {spec_of(at.plane.type).name, {bytes / at.plane.width()}, 0, bytes}});
    }
  }

  LiveState& state_;
  std::vector<FlatPlane> planes_;
  std::vector<std::pair<std::string, std::string_view>> extras_;
  std::string header_;
  std::uint64_t bytes_ = 0;
};

std::vector<SavedTensor> saved_tensors(LiveState& state) {
  std::vector<SavedTensor> tensors;
  for (const auto& [spec, parts] : whole_tensors(state.layout().model())) {
    SavedTensor& tensor = tensors.emplace_back(SavedTensor{spec, {}});
    for (const TensorId id : parts) {
      const Position at = state.layout().position(id);
      tensor.moment_count = state.layout().flat(at.flat).moment_count;
      std::uint64_t elements = 0;
      std::uint64_t step = state.step_count(at);
      const auto end_run = [&] {
        tensor.append(std::exchange(elements, 0), step, state.has_moments(at.flat),
                      state.moments());
      };
      state.for_each_shard(at, [&](std::size_t shard, const Extent& part) {
        const auto own = state.step_count(at) - state.missed_steps(at.flat).of(at.member, shard);
        if (elements > 0 && own != step) end_run();
        elements += part.count;
        step = own;
      });
      end_run();
    }
  }
  return tensors;
}

}  // namespace

// See Note [Atomic saves].
void save_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                const Extras& extras, const Progress& progress) {
  const int rank = state.rank();
  std::optional<RankFile> file;
  Manifest manifest;
  std::uint64_t total = 0;
  for (const std::string& bytes : on_every_rank(state, "save", [&] {
         state.prepare_to_save();
         return std::to_string(file.emplace(state, extras).bytes());
       })) {
    total += manifest.files.emplace_back(SavedFile{{}, std::stoull(bytes), {}}).bytes;
  }

  std::optional<SaveDirectory> place;
  manifest.saved_at = std::stoull(on_every_rank(state, "the start of a save", [&] {
    return rank == 0 ? std::to_string(place.emplace(directory, total).saved_at()) : "";
  })[0]);

  std::optional<BlockRing> ring;
  const std::vector<std::string> checksums = on_every_rank(state, "the files of a save", [&] {
    const std::filesystem::path path = directory / state_file_name(manifest.saved_at, rank);
    return file->write(ring.emplace(io, file->bytes()), path, progress).checksums;
  });

  on_every_rank(state, "the end of a save", [&] {
    for (std::size_t i = 0; i < checksums.size(); ++i) {
      manifest.files[i].name = state_file_name(manifest.saved_at, static_cast<int>(i));
      manifest.files[i].checksums = checksums[i];
    }
    manifest.tensors = saved_tensors(state);
    manifest.moments = state.moments();
    if (place) place->commit(manifest, *ring);
    return "";
  });
}

}  // namespace overspill::detail
