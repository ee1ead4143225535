#include <fmt/format.h>

#include <set>

#include "src/checkpoint/save_and_load.h"
#include "src/checkpoint/stored_state.h"

namespace overspill::detail {
namespace {

/// Fills this rank's shards from whichever files have their elements.
class Loader {
 public:
  Loader(Machinery& machinery, const std::filesystem::path& directory)
      : m_(machinery), stored_(directory, machinery.drive) {
    for (const Flat& flat : m_.layout.flats()) {
      saved_.emplace_back();
      moments_.push_back(false);
      for (const Member& member : flat.members) {
        const SavedTensor& saved = counterpart(m_.layout.tensor(member.id));
        saved_.back().push_back(&saved);
        if (flat.trainable && saved.has_moments) moments_.back() = true;
      }
    }
    require_nothing_left_over();
    stretches_ = stretches_of(m_.layout, moments_);
    for (const Stretch& stretch : stretches_) {
      for_each_part(stretch, m_.context.map.cells[stretch.flat].shard,
                    [&](const SavedTensor& saved, const Extent& part, std::uint64_t) {
                      stored_.locate(saved, stretch.plane, part, ranges_);
                    });
    }
  }

  std::uint64_t saved_at() const { return stored_.manifest().saved_at; }

  Extras extras() {
    const bool same_ranks = std::ssize(stored_.manifest().files) == m_.layout.ranks();
    return {stored_.extra(0, kSharedExtra).value_or(""),
            same_ranks ? stored_.extra(m_.context.map.rank, kOwnExtra) : std::nullopt};
  }

  void verify() { stored_.verify(ranges_, {}); }

  void load(const Progress& progress) {
    m_.steps.restart();
    for (std::size_t flat = 0; flat < saved_.size(); ++flat) {
      std::vector<std::uint64_t> steps;
      for (const SavedTensor* saved : saved_[flat])
        steps.push_back(moments_[flat] ? saved->step : 0);
      m_.context.updates.restore(flat, std::move(steps), moments_[flat]);
      m_.context.weights.invalidate(flat);
    }
    const std::uint64_t total = total_bytes(ranges_);
    stored_.reader().begin(ranges_);
    for (const Stretch& stretch : stretches_) {
      m_.state.overwrite(stretch.shard(m_.context.map), [&](Extent tile, std::span<std::byte> out) {
        tile.first += m_.context.map.cells[stretch.flat].shard.first;
        fill(stretch, tile, out);
        if (progress) progress(done_, total);
      });
    }
    m_.executor.drain();
  }

 private:
  const SavedTensor& counterpart(const TensorSpec& spec) {
    const SavedTensor& saved = stored_.tensor(spec.name);
    if (saved.spec.shape != spec.shape || saved.spec.dtype != spec.dtype) {
      throw CheckpointError(fmt::format(
          "'{}' holds '{}' as {} [{}], and the model has {} [{}]. Build the model as it was saved.",
          stored_.directory().string(), spec.name, name_of(saved.spec.dtype),
          fmt::join(saved.spec.shape, ", "), name_of(spec.dtype), fmt::join(spec.shape, ", ")));
    }
    matched_.insert(&saved);
    return saved;
  }

  void require_nothing_left_over() const {
    for (const SavedTensor& saved : stored_.manifest().tensors) {
      if (matched_.contains(&saved)) continue;
      throw CheckpointError(
          fmt::format("'{}' holds '{}', which the model lacks. Build the model as it was saved.",
                      stored_.directory().string(), saved.spec.name));
    }
  }

  /// Gives each stored tensor that reaches into the range, its part there, and where that starts.
  template <typename Use>
  void for_each_part(const Stretch& stretch, const Extent& range, const Use& use) const {
    const Flat& flat = m_.layout.flat(stretch.flat);
    for (const Member& member : flat.members_in(range)) {
      const SavedTensor& saved = *saved_[stretch.flat][&member - flat.members.data()];
      const Extent part = range.overlap(member.extent);
      if (!has_plane(stretch.plane, flat.dtype, saved.has_moments)) continue;
      use(saved, Extent{part.first - member.extent.first, part.count}, part.first - range.first);
    }
  }

  /// Padding, and the moments of a tensor that was saved without, are zero.
  void fill(const Stretch& stretch, const Extent& tile, std::span<std::byte> out) {
    const std::size_t width = out.size() / tile.count;
    auto filled = out.begin();
    for_each_part(stretch, tile, [&](const SavedTensor&, const Extent& part, std::uint64_t start) {
      const std::span<std::byte> place = out.subspan(start * width, part.count * width);
      std::fill(filled, place.begin(), std::byte{0});
      stored_.reader().fill(place);
      filled = place.end();
      done_ += place.size();
    });
    std::fill(filled, out.end(), std::byte{0});
  }

  Machinery& m_;
  StoredState stored_;
  std::vector<std::vector<const SavedTensor*>> saved_;  // By flat and member.
  std::set<const SavedTensor*> matched_;
  std::vector<bool> moments_;
  std::vector<Stretch> stretches_;
  std::vector<FileRange> ranges_;
  std::uint64_t done_ = 0;
};

}  // namespace

Extras load_state(Machinery& m, const std::filesystem::path& directory, const Progress& progress) {
  std::optional<Loader> loader;
  Extras extras;
  const std::vector<std::string> saves = together(m, "load", [&] {
    m.passes.require_no_open_gradients();
    m.steps.require_no_leases("load");
    if (m.steps.in_backward()) throw UsageError("Finish or abandon the step before load.");
    extras = loader.emplace(m, directory).extras();
    // A second read is the price of not losing steps that were never saved to a damaged file.
    if (m.steps.has_unsaved_steps()) loader->verify();
    return std::to_string(loader->saved_at());
  });
  if (std::set(saves.begin(), saves.end()).size() > 1) {
    throw UsageError("The ranks have opened different checkpoints. Give all the same directory.");
  }
  m.loaded = false;
  together(m, "the end of a load", [&] {
    loader->load(progress);
    return "";
  });
  m.loaded = true;
  return extras;
}

}  // namespace overspill::detail
