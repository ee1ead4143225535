#include <algorithm>

#include "src/schedule/gradient_schedule.h"

namespace overspill::detail {
namespace {

/// Each submission is summed over the ranks at once, and a rank keeps its shard of the sum.
class ShardedGradients final : public GradientSchedule {
 public:
  using GradientSchedule::GradientSchedule;

  std::optional<InSlot> submit(const Submitted& gradient, const Consumes& consumes) override {
    const Request mine =
        request_for(Call::Reduce, gradient.unit, gradient.last, pack_flags(gradient.used));
    const Requests all = agreement_.request(mine);
    const bool last = std::all_of(all.begin(), all.end(), [&](const Request& other) {
      return other.same_as(mine) && other.last;
    });
    InSlot in_slot = reduce(gradient.unit, gradient.packed, all, last ? consumes : nullptr);
    return last ? std::optional(std::move(in_slot)) : std::nullopt;
  }

  void serve(std::size_t unit, const Requests& all) override {
    const GradientSlot slot(*this);
    std::map<std::size_t, Array> zeros;
    for (const std::size_t flat : schedule_.layout().trainable_flats_of(unit)) {
      schedule_.clear(zeros[flat] = whole(slot.index(), flat));
    }
    reduce(unit, zeros, all, nullptr);
  }

  void complete(const std::string& label) override { agreement_.meet(label); }

  void show(std::size_t flat, const SumUse& use) override {
    use(schedule_.map().cells[flat].gradient, scale(flat));
  }

  bool holds_other_ranks_gradients() const override { return true; }

 private:
  /// `consumes` is null unless the unit is about to be updated.
  InSlot reduce(std::size_t unit, const std::map<std::size_t, Array>& packed, const Requests& all,
                const Consumes& consumes) {
    const Layout& layout = schedule_.layout();
    const std::vector<bool> by_tensor = unite_flags(
        payloads_for(request_for(Call::Reduce, unit), all), layout.unit(unit).tensors.size());
    InSlot in_slot;
    for (const std::size_t flat : layout.trainable_flats_of(unit)) {
      const std::vector<bool> used = members_of(flat, by_tensor);
      if (!any_of(used)) continue;
      if (layout.ranks() > 1)
        schedule_.collective(Collective::Kind::ReduceScatter, packed.at(flat));
      const Array shard = packed.at(flat)[schedule_.map().cells[flat].shard];
      if (consumes && consumes(flat, used) && would_be_stored_unchanged(flat, shard)) {
        measure(flat, 0, shard);
        total(flat);
        flats_[flat] = {.used = used};
        in_slot.emplace(flat, shard);
      } else {
        add_to_plane(flat, shard, used, Norm::Now);
      }
    }
    return in_slot;
  }

  bool would_be_stored_unchanged(std::size_t flat, const Array& addend) const {
    return !flats_[flat].stored && schedule_.map().cells[flat].gradient.width() >= addend.width();
  }

  bool takes_factor(std::size_t) const override { return true; }

  void scale_members(std::size_t flat, const std::vector<double>& factors) override {
    scale_in_plane(flat, factors, schedule_.map().cells[flat].shard.first, Norm::Now);
  }
};

}  // namespace

std::unique_ptr<GradientSchedule> make_sharded_gradients(Schedule& schedule,
                                                         UpdateSchedule& updates,
                                                         Agreement& agreement) {
  return std::make_unique<ShardedGradients>(schedule, updates, agreement);
}

}  // namespace overspill::detail
