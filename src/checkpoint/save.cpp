#include <algorithm>

#include "src/checkpoint/block_writer.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/safetensors.h"
#include "src/checkpoint/save_and_load.h"

namespace overspill::detail {
namespace {

/// One rank's file: its share of every plane, and then its extras.
class RankFile {
 public:
  RankFile(Machinery& machinery, const Extras& extras) : m_(machinery) {
    std::vector<bool> moments;
    for (std::size_t flat = 0; flat < m_.layout.flats().size(); ++flat) {
      moments.push_back(m_.context.updates.has_moments(flat));
    }
    stretches_ = stretches_of(m_.layout, moments);
    if (m_.context.map.rank == 0) extras_.emplace_back(kSharedExtra, extras.shared);
    if (extras.own) extras_.emplace_back(kOwnExtra, *extras.own);

    std::vector<NamedTensor> tensors;
    for (const Stretch& stretch : stretches_) list_pieces(stretch, tensors);
    for (const auto& [name, text] : extras_) {
      tensors.push_back({name, {"U8", {text.size()}, 0, text.size()}});
    }
    header_ = make_safetensors_header(tensors);
    bytes_ = header_.size();
    for (const auto& [name, tensor] : tensors) bytes_ += tensor.bytes;
  }

  std::uint64_t bytes() const { return bytes_; }

  SavedFile write(Conveyor& conveyor, const std::filesystem::path& path, const Progress& progress) {
    BlockWriter writer(conveyor, path, bytes_);
    writer.append(header_);
    for (const Stretch& stretch : stretches_) {
      const Array& plane = stretch.shard(m_.context.map);
      const std::uint64_t origin = m_.context.map.cells[stretch.flat].shard.first;
      const Extent share = share_of(stretch.flat);
      const std::size_t width = size_of(plane.dtype);
      m_.state.scan(plane, {share.first - origin, share.count}, [&](Extent tile, auto values) {
        tile.first += origin;
        for (const Member& member : m_.layout.flat(stretch.flat).members_in(tile)) {
          const Extent part = tile.overlap(member.extent);
          writer.append(values.subspan((part.first - tile.first) * width, part.count * width));
        }
        if (progress) progress(std::min(writer.appended(), bytes_ - 1), bytes_);
      });
    }
    for (const auto& [name, text] : extras_) writer.append(text);
    SavedFile record = writer.finish();
    if (progress) progress(bytes_, bytes_);
    return record;
  }

 private:
  /// At stage 0 every rank has everything, and still writes only this.
  Extent share_of(std::size_t flat) const {
    const std::uint64_t count = m_.layout.flat(flat).elements / m_.layout.ranks();
    return {count * static_cast<std::uint64_t>(m_.context.map.rank), count};
  }

  void list_pieces(const Stretch& stretch, std::vector<NamedTensor>& tensors) const {
    const Flat& flat = m_.layout.flat(stretch.flat);
    for (const auto& [id, extent] : flat.members) {
      const Extent part = share_of(stretch.flat).overlap(extent);
      if (part.count == 0) continue;
      tensors.push_back(
          {piece_name(stretch.plane, part.first - extent.first, m_.layout.tensor(id).name),
           {plane_dtype(stretch.plane, flat.dtype),
            {part.count},
            0,
            part.count * plane_width(stretch.plane, flat.dtype)}});
    }
  }

  Machinery& m_;
  std::vector<Stretch> stretches_;
  std::vector<std::pair<std::string, std::string_view>> extras_;
  std::string header_;
  std::uint64_t bytes_ = 0;
};

void require_between_steps(Machinery& m) {
  if (!m.loaded) throw UsageError("The engine has no weights to save.");
  m.passes.require_no_open_gradients();
  m.steps.require_ready("save");
  m.steps.require_no_leases("save");
  for (std::size_t flat = 0; flat < m.layout.flats().size(); ++flat) {
    if (!m.context.gradients.any_used(flat)) continue;
    throw UsageError(
        "The engine holds gradients that no step has used, and a checkpoint would lose them. Save "
        "after step(), or drop them with zero_grad().");
  }
}

std::vector<SavedTensor> saved_tensors(const Machinery& m) {
  std::vector<SavedTensor> tensors;
  for (std::size_t unit = 0; unit < m.layout.units(); ++unit) {
    for (std::size_t index = 0; index < m.layout.unit(unit).tensors.size(); ++index) {
      const Position at = m.layout.position({unit, index});
      tensors.push_back({m.layout.tensor({unit, index}), m.context.updates.step_count(at),
                         m.context.updates.has_moments(at.flat)});
    }
  }
  return tensors;
}

}  // namespace

// See Note [Atomic saves].
void save_state(Machinery& m, const std::filesystem::path& directory, const Extras& extras,
                const Progress& progress) {
  const int rank = m.context.map.rank;
  std::optional<RankFile> file;
  Manifest manifest;
  std::uint64_t total = 0;
  for (const std::string& bytes : together(m, "save", [&] {
         require_between_steps(m);
         m.context.updates.run_all();
         return std::to_string(file.emplace(m, extras).bytes());
       })) {
    total += manifest.files.emplace_back(SavedFile{{}, std::stoull(bytes), {}}).bytes;
  }

  std::optional<SaveDirectory> place;
  manifest.saved_at = std::stoull(together(m, "the start of a save", [&] {
    return rank == 0 ? std::to_string(place.emplace(directory, total).saved_at()) : "";
  })[0]);

  std::optional<Conveyor> conveyor;
  const std::vector<std::string> checksums = together(m, "the files of a save", [&] {
    const std::filesystem::path path = directory / state_file_name(manifest.saved_at, rank);
    return file->write(conveyor.emplace(m.drive, file->bytes()), path, progress).checksums;
  });

  together(m, "the end of a save", [&] {
    for (std::size_t i = 0; i < checksums.size(); ++i) {
      manifest.files[i].name = state_file_name(manifest.saved_at, static_cast<int>(i));
      manifest.files[i].checksums = checksums[i];
    }
    manifest.tensors = saved_tensors(m);
    if (place) place->commit(manifest, *conveyor);
    return "";
  });
  m.steps.note_checkpoint();
}

}  // namespace overspill::detail
