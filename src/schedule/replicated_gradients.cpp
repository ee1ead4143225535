#include <algorithm>
#include <utility>

#include "src/schedule/gradient_schedule.h"

namespace overspill::detail {
namespace {

/// A rank adds up its own gradients in a whole plane, and the ranks sum them once in a step.
///
/// Note [Early reduction]
/// Summing only after the last backward pass would leave the device idle meanwhile. So a unit that
/// has had as many submissions as in the last step is summed at once, under the rest of backward.
/// That is a guess. Each rank keeps a copy of what the sum overwrites, and puts it back if any
/// rank's gradient changes again. A wrong guess therefore changes no bit.
class ReplicatedGradients final : public GradientSchedule {
 public:
  ReplicatedGradients(Schedule& schedule, UpdateSchedule& updates, Agreement& agreement)
      : GradientSchedule(schedule, updates, agreement),
        submissions_(schedule.layout().units()),
        expected_(submissions_) {}

  std::optional<InSlot> submit(const Submitted& gradient, const Consumes&) override {
    const Layout& layout = schedule_.layout();
    const std::vector<std::size_t>& flats = layout.trainable_flats_of(gradient.unit);
    std::vector<bool> held(gradient.used.size());
    for (const std::size_t flat : flats) {
      const std::vector<bool> members = members_of(flat, gradient.used);
      if (any_of(members)) {
        undo_reduction(flat);
        add_to_plane(flat, gradient.packed.at(flat), members, Norm::Later);
      }
      for (std::size_t member = 0; member < members.size(); ++member) {
        held[layout.flat(flat).members[member].id.index] = used(flat)[member];
      }
    }
    const bool as_many_as_expected = ++submissions_[gradient.unit] == expected_[gradient.unit];
    if (!gradient.last) {
      if (as_many_as_expected) reduce_early(gradient);
      return std::nullopt;
    }
    const Request vote = request_for(Call::Vote, gradient.unit, true, pack_flags(held));
    const std::vector<std::string> in_favour = payloads_for(vote, agreement_.request(vote));
    if (std::ssize(in_favour) < layout.ranks()) return std::nullopt;
    held = unite_flags(in_favour, held.size());
    for (const std::size_t flat : flats) {
      const std::vector<bool> members = members_of(flat, held);
      if (any_of(members)) reduce(flat, gradient.slot, members);
    }
    return InSlot{};
  }

  void serve(std::size_t, const Requests&) override {
    throw Error("Internal error: a rank has asked to reduce a replicated gradient alone.");
  }

  void complete(const std::string& label) override {
    std::vector<bool> flags;
    for (const FlatState& state : flats_) {
      flags.insert(flags.end(), {state.stored && !state.reduced, state.early, !state.early});
      flags.insert(flags.end(), state.used.begin(), state.used.end());
    }
    flags = unite_flags(agreement_.meet(label, pack_flags(flags)), flags.size());
    auto next = flags.begin();
    for (std::size_t flat = 0; flat < flats_.size(); ++flat) {
      const bool some_unreduced = *next++;
      const bool some_early = *next++;
      const bool some_not_early = *next++;
      const auto first = std::exchange(next, next + std::ssize(used(flat)));
      if (some_unreduced || (some_early && some_not_early)) {
        reduce(flat, GradientSlot(*this).index(), {first, next});
      } else if (some_early) {
        flats_[flat] = {.used = {first, next}, .stored = true, .reduced = true};
      }
    }
  }

  /// Summing in the plane would change how later gradients are rounded, so this sums in a slot.
  void show(std::size_t flat, const SumUse& use) override {
    const Cells& cell = schedule_.map().cells[flat];
    const FlatState& state = flats_[flat];
    const std::vector<bool> unlike =
        unite_flags(agreement_.meet("a look at a gradient",
                                    pack_flags({!state.early, !state.reduced || state.early})),
                    2);
    const bool all_early = !unlike[0];
    const bool all_complete = !unlike[1];
    if (all_early || all_complete) return use(cell.shard_of(Plane::Gradient), scale(flat));

    const GradientSlot slot(*this);
    const Array all = whole(slot.index(), flat);
    schedule_.add(Accumulate{all, state.stored ? cell.gradient : Array{}, 0});
    if (state.early) {
      schedule_.add(Accumulate{all[cell.shard], cell.unreduced_gradient, 0});
    } else if (state.reduced) {
      keep_own_part(all, state.factor);
    }
    sum_over_ranks(all, cell);
    use(all[cell.shard], 1.0 / schedule_.layout().ranks());
  }

  void stepped() override {
    expected_ = std::exchange(submissions_, std::vector<std::uint64_t>(expected_.size()));
    const auto keeps_copy = [](const Cells& cell) { return !cell.unreduced_gradient.empty(); };
    if (std::ranges::none_of(schedule_.map().cells, keeps_copy)) return;
    // A unit that the ranks used unequally would only make them wait for a vote that fails.
    const std::string mine(reinterpret_cast<const char*>(expected_.data()),
                           expected_.size() * sizeof(std::uint64_t));
    for (const std::string& theirs : agreement_.meet("the count of submissions", mine)) {
      for (std::size_t unit = 0; unit < expected_.size(); ++unit) {
        const std::size_t at = unit * sizeof(std::uint64_t);
        if (theirs.compare(at, sizeof(std::uint64_t), mine, at, sizeof(std::uint64_t)) != 0) {
          expected_[unit] = 0;
        }
      }
    }
  }

  void count_left_out(std::size_t unit, std::uint64_t submissions) override {
    submissions_[unit] += submissions;
  }

  bool holds_other_ranks_gradients() const override { return false; }

 private:
  /// Sums each flat that every rank has just added to.
  void reduce_early(const Submitted& gradient) {
    const std::vector<std::size_t>& flats = schedule_.layout().trainable_flats_of(gradient.unit);
    if (schedule_.map().cells[flats.front()].unreduced_gradient.empty()) return;
    std::vector<bool> missing(flats.size());
    for (std::size_t i = 0; i < flats.size(); ++i) {
      missing[i] = !any_of(members_of(flats[i], gradient.used));
    }
    Request vote = request_for(Call::Vote, gradient.unit, false, pack_flags(missing));
    vote.label = "an early reduction";
    const std::vector<std::string> in_favour = payloads_for(vote, agreement_.request(vote));
    if (std::ssize(in_favour) < schedule_.layout().ranks()) return;
    missing = unite_flags(in_favour, missing.size());
    for (std::size_t i = 0; i < flats.size(); ++i) {
      if (missing[i]) continue;
      const Cells& cell = schedule_.map().cells[flats[i]];
      schedule_.add(Move{cell.shard_of(Plane::Gradient).region, cell.unreduced_gradient.region});
      reduce(flats[i], gradient.slot, used(flats[i]));
      flats_[flats[i]].early = true;
    }
  }

  /// Sums a plane over the ranks, through a slot. `used` marks the members that any rank used.
  void reduce(std::size_t flat, std::size_t slot, const std::vector<bool>& used) {
    updates_.run_use_of_gradient(flat);
    undo_reduction(flat);
    const Cells& cell = schedule_.map().cells[flat];
    const Array all = whole(slot, flat);
    const Array shard = cell.shard_of(Plane::Gradient);
    schedule_.add(Accumulate{all, flats_[flat].stored ? cell.gradient : Array{}, 0});
    sum_over_ranks(all, cell);
    schedule_.add(Accumulate{shard, all[cell.shard], 0});
    measure(flat, 0, shard);
    total(flat);
    flats_[flat] = {.used = used, .stored = true, .reduced = true};
  }

  void sum_over_ranks(const Array& all, const Cells& cell) {
    using Kind = Collective::Kind;
    schedule_.collective(cell.shard.count == all.size() ? Kind::AllReduce : Kind::ReduceScatter,
                         all);
  }

  /// Lets a reduced plane take more gradients.
  void undo_reduction(std::size_t flat) {
    FlatState& state = flats_[flat];
    if (!state.reduced) return;
    updates_.run_use_of_gradient(flat);
    const Cells& cell = schedule_.map().cells[flat];
    state.reduced = false;
    if (std::exchange(state.early, false)) {
      schedule_.add(Move{cell.unreduced_gradient.region, cell.shard_of(Plane::Gradient).region});
      return;
    }
    keep_own_part(cell.gradient, std::exchange(state.factor, 1));
  }

  /// Each rank keeps a sum in its own part and zeroes the rest, so that the next reduction counts
  /// the sum only once.
  void keep_own_part(const Array& plane, double factor) {
    const std::uint64_t count =
        plane.size() / static_cast<std::uint64_t>(schedule_.layout().ranks());
    const Extent own{count * static_cast<std::uint64_t>(schedule_.map().rank), count};
    schedule_.clear(plane[{0, own.first}]);
    schedule_.clear(plane[{own.end(), plane.size() - own.end()}]);
    schedule_.add(Accumulate{plane[own], {}, static_cast<float>(factor)});
  }

  bool takes_factor(std::size_t flat) const override {
    return flats_[flat].reduced && !flats_[flat].early;
  }

  void scale_members(std::size_t flat, const std::vector<double>& factors) override {
    undo_reduction(flat);
    scale_in_plane(flat, factors, 0, Norm::Later);
  }

  std::vector<std::uint64_t> submissions_;  // By unit, in this step.
  std::vector<std::uint64_t> expected_;     // In the last one.
};

}  // namespace

std::unique_ptr<GradientSchedule> make_replicated_gradients(Schedule& schedule,
                                                            UpdateSchedule& updates,
                                                            Agreement& agreement) {
  return std::make_unique<ReplicatedGradients>(schedule, updates, agreement);
}

}  // namespace overspill::detail
