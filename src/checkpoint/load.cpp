#include <fmt/format.h>

#include <set>

#include "src/checkpoint/save_and_load.h"
#include "src/checkpoint/stored_state.h"

namespace overspill::detail {
namespace {

/// Fills this rank's shards from whichever files have their elements.
class Loader {
 public:
  Loader(LiveState& state, const FileIo& io, const std::filesystem::path& directory)
      : state_(state), stored_(directory, io) {
    for (const Flat& flat : state_.layout().flats()) {
      saved_.emplace_back();
      moments_.push_back(false);
      for (const Member& member : flat.members) {
        const SavedTensor& saved = counterpart(state_.layout().tensor(member.id));
        saved_.back().push_back(&saved);
        if (flat.trainable && saved.has_moments) moments_.back() = true;
      }
    }
    require_nothing_left_over();
    planes_ = planes_in_file_order(state_.layout(), moments_);
    for (const FlatPlane& at : planes_) {
      for_each_part(at, state_.shard(at.flat),
                    [&](const SavedTensor& saved, const Extent& part, std::uint64_t) {
                      stored_.locate(saved, at.plane.plane, part, ranges_);
                    });
    }
  }

  std::uint64_t saved_at() const { return stored_.manifest().saved_at; }

  Extras extras() {
    const bool same_ranks = std::ssize(stored_.manifest().files) == state_.layout().ranks();
    return {stored_.extra(0, kSharedExtra).value_or(""),
            same_ranks ? stored_.extra(state_.rank(), kOwnExtra) : std::nullopt};
  }

  void verify() { stored_.verify(ranges_, {}); }

  void load(const Progress& progress) {
    state_.begin_load();
    for (std::size_t flat = 0; flat < saved_.size(); ++flat) {
      std::vector<std::uint64_t> steps;
      for (const SavedTensor* saved : saved_[flat])
        steps.push_back(moments_[flat] ? saved->step : 0);
      state_.restore(flat, std::move(steps), moments_[flat]);
    }
    const std::uint64_t total = total_bytes(ranges_);
    stored_.reader().begin(ranges_);
    for (const FlatPlane& at : planes_) {
      state_.overwrite(at, [&](const Extent& tile, std::span<std::byte> out) {
        fill(at, tile, out);
        if (progress) progress(done_, total);
      });
    }
    state_.flush();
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
  void for_each_part(const FlatPlane& at, const Extent& range, const Use& use) const {
    const Flat& flat = state_.layout().flat(at.flat);
    for (const Member& member : flat.members_in(range)) {
      const SavedTensor& saved = *saved_[at.flat][&member - flat.members.data()];
      const Extent part = range.overlap(member.extent);
      if (at.plane.role == Role::Optimizer && !saved.has_moments) continue;
      use(saved, Extent{part.first - member.extent.first, part.count}, part.first - range.first);
    }
  }

  /// Padding, and the moments of a tensor that was saved without, are zero.
  void fill(const FlatPlane& at, const Extent& tile, std::span<std::byte> out) {
    const std::size_t width = out.size() / tile.count;
    auto filled = out.begin();
    for_each_part(at, tile, [&](const SavedTensor&, const Extent& part, std::uint64_t start) {
      const std::span<std::byte> place = out.subspan(start * width, part.count * width);
      std::fill(filled, place.begin(), std::byte{0});
      stored_.reader().fill(place);
      filled = place.end();
      done_ += place.size();
    });
    std::fill(filled, out.end(), std::byte{0});
  }

  LiveState& state_;
  StoredState stored_;
  std::vector<std::vector<const SavedTensor*>> saved_;  // By flat and member.
  std::set<const SavedTensor*> matched_;
  std::vector<bool> moments_;
  std::vector<FlatPlane> planes_;
  std::vector<FileRange> ranges_;
  std::uint64_t done_ = 0;
};

}  // namespace

Extras load_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                  const Progress& progress) {
  std::optional<Loader> loader;
  Extras extras;
  const std::vector<std::string> saves = on_every_rank(state, "load", [&] {
    state.require_loadable();
    extras = loader.emplace(state, io, directory).extras();
    // Check the files first, so that a damaged one cannot destroy steps that were never saved.
    if (state.has_unsaved_steps()) loader->verify();
    return std::to_string(loader->saved_at());
  });
  if (std::set(saves.begin(), saves.end()).size() > 1) {
    throw UsageError("The ranks have opened different checkpoints. Give all the same directory.");
  }
  on_every_rank(state, "the end of a load", [&] {
    loader->load(progress);
    return "";
  });
  state.end_load();
  return extras;
}

}  // namespace overspill::detail
