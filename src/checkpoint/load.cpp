#include <fmt/format.h>

#include <set>

#include "src/checkpoint/converted_moments.h"
#include "src/checkpoint/counterparts.h"
#include "src/checkpoint/save_and_load.h"

namespace overspill::detail {
namespace {

/// Fills this rank's shards from whichever files have their elements.
class Loader {
 public:
  Loader(LiveState& state, const FileIo& io, const CheckedLoad& source)
      : state_(state),
        keeps_moments_(source.scope == LoadScope::Weights),
        stored_(source.directory, io),
        saved_(counterparts(state.layout(), stored_)) {
    for (std::size_t flat = 0; flat < saved_.size(); ++flat) {
      const bool saved = state_.layout().flat(flat).trainable &&
                         std::ranges::any_of(saved_[flat], &Counterpart::has_moments);
      moments_.push_back(keeps_moments_ ? state_.has_moments(flat) : saved);
    }
    planes_ = planes_in_file_order(state_, moments_);
    std::erase_if(planes_, [&](const FlatPlane& at) {
      return keeps_moments_ && spec_of(at.plane.plane).is_moment;
    });
    // Converting takes over the reader, so those planes come after all that are streamed.
    std::stable_partition(planes_.begin(), planes_.end(),
                          [&](const FlatPlane& at) { return is_streamed(at); });
    for (const FlatPlane& at : planes_) {
      const bool streamed = is_streamed(at);
      for_each_part(at, state_.shard(at.flat),
                    [&](const Counterpart& from, const Extent& part, std::uint64_t) {
                      total_ += at.plane.bytes_of(part.count);
                      if (streamed) stored_.locate(*from.saved, at.plane.plane, part, ranges_);
                    });
    }
  }

  /// What the user should know, if the run will not go on exactly as it was saved.
  std::vector<std::string> warnings() const {
    std::vector<std::string> found;
    const std::string directory = stored_.directory();
    if (converts() && stored_.manifest().moments != state_.moments()) {
      found.push_back(fmt::format(
          "'{0}' has its moments in {1}, and they were converted to {2}. Set moments={1} "
          "to go on exactly as it was saved.",
          directory, name_of(stored_.manifest().moments), name_of(state_.moments())));
    } else if (converts()) {
      found.push_back(fmt::format(
          "'{}' was saved with tensors in other parts, which end inside a block of int8 moments. "
          "Those moments were rounded again.",
          directory));
    }
    for (std::size_t flat = 0; flat < saved_.size() && !keeps_moments_; ++flat) {
      const Counterpart* mixed = nullptr;
      for_each_saved_shard(flat, [&](std::size_t member, std::size_t, const Counterpart& part) {
        if (part.has_several_steps()) mixed = &saved_[flat][member];
      });
      if (mixed == nullptr) continue;
      found.push_back(fmt::format(
          "In '{}', the parts of tensors such as '{}' have taken different numbers of steps. Where "
          "they are now in one shard, all go on from the largest.",
          directory, mixed->saved->spec.name));
      break;
    }
    return found;
  }

  std::uint64_t saved_at() const { return stored_.manifest().saved_at; }

  Extras extras() {
    const bool same_ranks = std::ssize(stored_.manifest().files) == state_.layout().ranks();
    return {stored_.extra(0, kSharedExtra).value_or(""),
            same_ranks ? stored_.extra(state_.rank(), kOwnExtra) : std::nullopt};
  }

  /// Checks the files before anything is replaced, and reports that as the first half of the
  /// progress. A conversion reads past this rank's shards, so it needs all of every file checked.
  void verify(const Progress& progress) {
    stored_.verify(converts() ? stored_.everything() : ranges_, [&](auto done, auto total) {
      const double share = static_cast<double>(done) / static_cast<double>(total);
      const auto scaled = static_cast<std::uint64_t>(share * static_cast<double>(total_));
      if (progress) progress(scaled, 2 * total_);
    });
  }

  void load(const Progress& progress) {
    const std::uint64_t verified = state_.has_weights() ? total_ : 0;
    state_.begin_load();
    for (std::size_t flat = 0; flat < saved_.size(); ++flat) {
      std::vector<std::uint64_t> steps;
      for (const Counterpart& from : saved_[flat]) {
        const std::uint64_t step =
            keeps_moments_ ? state_.step_count({flat, steps.size()}) : from.step();
        steps.push_back(moments_[flat] ? step : 0);
      }
      MissedSteps missed = keeps_moments_ ? state_.missed_steps(flat) : saved_missed_steps(flat);
      state_.restore(flat, std::move(steps), moments_[flat]);
      state_.missed_steps(flat) = std::move(missed);
    }
    stored_.reader().begin(ranges_);
    for (const FlatPlane& at : planes_) {
      const bool streamed = is_streamed(at);
      state_.overwrite(at, [&](const Extent& tile, std::span<std::byte> out) {
        fill(at, streamed, tile, out);
        progress(verified + done_, verified + total_);
      });
    }
    state_.flush();
  }

 private:
  /// Calls `use(member, shard, part)` for each part of a tensor with moments that a shard holds.
  template <typename Use>
  void for_each_saved_shard(std::size_t flat, const Use& use) const {
    for (std::size_t member = 0; moments_[flat] && member < saved_[flat].size(); ++member) {
      const Counterpart& whole = saved_[flat][member];
      state_.for_each_shard({flat, member}, [&](std::size_t shard, const Extent& part) {
        use(member, shard, Counterpart{whole.saved, {whole.extent.first + part.first, part.count}});
      });
    }
  }

  MissedSteps saved_missed_steps(std::size_t flat) const {
    MissedSteps missed;
    for_each_saved_shard(flat, [&](std::size_t member, std::size_t shard, const Counterpart& part) {
      missed.add(member, shard, saved_[flat][member].step() - part.step());
    });
    return missed;
  }

  bool converts(const FlatPlane& at, const Counterpart& from) const {
    if (!spec_of(at.plane.plane).is_moment || !from.has_moments()) return false;
    return stored_.manifest().moments != state_.moments() ||
           (state_.moments() == MomentType::Int8 && !from.shares_blocks());
  }

  bool is_streamed(const FlatPlane& at) const {
    return std::ranges::none_of(saved_[at.flat], [&](auto& from) { return converts(at, from); });
  }

  bool converts() const { return !planes_.empty() && !is_streamed(planes_.back()); }

  /// Gives each piece of the range that has stored values: its tensor, its extent in the stored
  /// one, and where it starts in the range. Only a piece that is converted may span runs.
  template <typename Use>
  void for_each_part(const FlatPlane& at, const Extent& range, const Use& use) const {
    const Flat& flat = state_.layout().flat(at.flat);
    for (const Member& member : flat.members_in(range)) {
      const Counterpart& from = saved_[at.flat][&member - flat.members.data()];
      const Extent live = range.overlap(member.extent);
      const Extent wanted{from.extent.first + live.first - member.extent.first, live.count};
      const auto give = [&](const Extent& part) {
        use(from, part, live.first - range.first + part.first - wanted.first);
      };
      if (converts(at, from)) {
        give(wanted);
        continue;
      }
      if (!spec_of(at.plane.plane).used_with(from.saved->moment_count)) continue;
      for (const SavedRun& run : from.saved->runs_in(wanted)) {
        if (at.plane.role != Role::Optimizer || run.has_moments) give(wanted.overlap(run.extent));
      }
    }
  }

  /// Padding, and the moments of a tensor that was saved without, are zero.
  void fill(const FlatPlane& at, bool streamed, const Extent& tile, std::span<std::byte> out) {
    auto filled = out.begin();
    for_each_part(at, tile, [&](const Counterpart& from, const Extent& part, std::uint64_t start) {
      const std::span<std::byte> place =
          out.subspan(at.plane.bytes_of(start), at.plane.bytes_of(part.count));
      std::fill(filled, place.begin(), std::byte{0});
      if (streamed) {
        stored_.reader().fill(place);
      } else if (converts(at, from)) {
        converted_.fill(*from.saved, at.plane, part, place.data());
      } else {
        stored_.copy(*from.saved, at.plane.plane, part, place.data());
      }
      filled = place.end();
      done_ += place.size();
    });
    std::fill(filled, out.end(), std::byte{0});
  }

  LiveState& state_;
  bool keeps_moments_;
  StoredState stored_;
  ConvertedMoments converted_{stored_};
  std::vector<std::vector<Counterpart>> saved_;
  std::vector<bool> moments_;
  std::vector<FlatPlane> planes_;
  std::vector<FileRange> ranges_;
  std::uint64_t total_ = 0;
  std::uint64_t done_ = 0;
};

}  // namespace

CheckedLoad check_state(LiveState& state, const FileIo& io, const std::filesystem::path& directory,
                        LoadScope scope, const Progress& progress) {
  CheckedLoad checked{directory, scope, 0, {}};
  const std::vector<std::string> saves = on_every_rank(state, "load", [&] {
    state.require_loadable();
    Loader loader(state, io, checked);
    checked.extras = loader.extras();
    // The engine's weights may be the last good copy even if they were saved, because the damaged
    // checkpoint may be that very save. So check before replacing them.
    if (state.has_weights()) loader.verify(progress);
    return std::to_string(checked.saved_at = loader.saved_at());
  });
  if (std::set(saves.begin(), saves.end()).size() > 1) {
    throw UsageError("The ranks have opened different checkpoints. Give all the same directory.");
  }
  return checked;
}

void load_state(LiveState& state, const FileIo& io, CheckedLoad& checked, const Progress& progress,
                const WarningHandler& warn) {
  std::optional<Loader> loader;
  on_every_rank(state, "the start of a load", [&] {
    state.require_loadable();
    if (checked.scope == LoadScope::Weights) state.finish_updates();
    if (loader.emplace(state, io, checked).saved_at() == checked.saved_at) return "";
    throw CheckpointError(fmt::format("Another save has just replaced '{}'. Load it again.",
                                      checked.directory.string()));
  });

  // Giving up halfway, as after Ctrl-C, would leave neither the old weights nor the new ones.
  const bool must_finish = state.has_weights();
  std::exception_ptr held_back;
  on_every_rank(state, "the end of a load", [&] {
    loader->load([&](std::uint64_t done, std::uint64_t total) {
      try {
        if (progress && !held_back) progress(done, total);
      } catch (...) {
        if (!must_finish) throw;
        held_back = std::current_exception();
      }
    });
    return "";
  });
  state.end_load();
  checked.is_loaded = true;
  if (held_back) throw RecoverableError{held_back};
  for (const std::string& message : loader->warnings()) {
    if (state.rank() == 0) warn(message);
  }
}

}  // namespace overspill::detail
