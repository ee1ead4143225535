#include <fmt/format.h>

#include <set>

#include "src/checkpoint/converted_moments.h"
#include "src/checkpoint/save_and_load.h"

namespace overspill::detail {
namespace {

const char* type_of(const TensorSpec& spec) {
  return spec.dtype == DType::Bytes ? spec.element_type.c_str() : name_of(spec.dtype);
}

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
    planes_ = planes_in_file_order(state_, moments_);
    // Converting takes over the reader, so those planes come after all that are copied.
    std::stable_partition(planes_.begin(), planes_.end(),
                          [&](const FlatPlane& at) { return !converts(at); });
    for (const FlatPlane& at : planes_) {
      for_each_part(at, state_.shard(at.flat),
                    [&](const SavedTensor& saved, const Extent& part, std::uint64_t) {
                      total_ += at.plane.bytes_of(part.count);
                      if (!converts(at)) stored_.locate(saved, at.plane.plane, part, ranges_);
                    });
    }
  }

  /// What the user should know, if the moments are converted.
  std::optional<std::string> conversion() const {
    if (planes_.empty() || !converts(planes_.back())) return std::nullopt;
    return fmt::format(
        "'{0}' has its moments in {1}, and they were converted to {2}. Set moments={1} "
        "to go on exactly as it was saved.",
        stored_.directory().string(), name_of(stored_.manifest().moments),
        name_of(state_.moments()));
  }

  std::uint64_t saved_at() const { return stored_.manifest().saved_at; }

  Extras extras() {
    const bool same_ranks = std::ssize(stored_.manifest().files) == state_.layout().ranks();
    return {stored_.extra(0, kSharedExtra).value_or(""),
            same_ranks ? stored_.extra(state_.rank(), kOwnExtra) : std::nullopt};
  }

  /// A conversion reads past this rank's shards, so it needs the whole of the files.
  void verify() { stored_.verify(conversion() ? stored_.everything() : ranges_, {}); }

  void load(const Progress& progress) {
    state_.begin_load();
    for (std::size_t flat = 0; flat < saved_.size(); ++flat) {
      std::vector<std::uint64_t> steps;
      for (const SavedTensor* saved : saved_[flat])
        steps.push_back(moments_[flat] ? saved->step : 0);
      state_.restore(flat, std::move(steps), moments_[flat]);
    }
    stored_.reader().begin(ranges_);
    for (const FlatPlane& at : planes_) {
      state_.overwrite(at, [&](const Extent& tile, std::span<std::byte> out) {
        fill(at, tile, out);
        if (progress) progress(done_, total_);
      });
    }
    state_.flush();
  }

 private:
  bool converts(const FlatPlane& at) const {
    return spec_of(at.plane.plane).is_moment && stored_.manifest().moments != state_.moments();
  }

  const SavedTensor& counterpart(const TensorSpec& spec) {
    const SavedTensor& saved = stored_.tensor(spec.name);
    if (saved.spec.shape != spec.shape || std::string_view(type_of(saved.spec)) != type_of(spec) ||
        saved.spec.dtype != spec.dtype) {
      throw CheckpointError(fmt::format(
          "'{}' holds '{}' as {} [{}], and the model has {} [{}]. Build the model as it was saved.",
          stored_.directory().string(), spec.name, type_of(saved.spec),
          fmt::join(saved.spec.shape, ", "), type_of(spec), fmt::join(spec.shape, ", ")));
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
    auto filled = out.begin();
    for_each_part(at, tile, [&](const SavedTensor& saved, const Extent& part, std::uint64_t start) {
      const std::span<std::byte> place =
          out.subspan(at.plane.bytes_of(start), at.plane.bytes_of(part.count));
      std::fill(filled, place.begin(), std::byte{0});
      if (converts(at)) {
        converted_.fill(saved, at.plane, part, place.data());
      } else {
        stored_.reader().fill(place);
      }
      filled = place.end();
      done_ += place.size();
    });
    std::fill(filled, out.end(), std::byte{0});
  }

  LiveState& state_;
  StoredState stored_;
  ConvertedMoments converted_{stored_};
  std::vector<std::vector<const SavedTensor*>> saved_;  // By flat and member.
  std::set<const SavedTensor*> matched_;
  std::vector<bool> moments_;
  std::vector<FlatPlane> planes_;
  std::vector<FileRange> ranges_;
  std::uint64_t total_ = 0;
  std::uint64_t done_ = 0;
};

}  // namespace

Extras load_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                  const Progress& progress, const WarningHandler& warn) {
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
  if (const auto message = loader->conversion(); message && state.rank() == 0) warn(*message);
  return extras;
}

}  // namespace overspill::detail
