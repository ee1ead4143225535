#include "src/plan/estimate.h"

#include <numeric>

#include "src/runtime/cost_model.h"

namespace overspill::detail {
namespace {

using kernels::AdamPass;

// A replay has a queue for the fabric and for each drive. Here they are two more resources.
constexpr std::size_t kFabric = kResources;
constexpr std::size_t kDrives = kResources + 1;
constexpr std::size_t kAll = kResources + 2;

/// The seconds for which one rank's work keeps each resource busy.
struct Load {
  std::array<double, kAll> seconds{};

  double longest() const { return std::ranges::max(seconds); }
  void add(const Cost& cost, double times = 1) {
    for (std::size_t i = 0; i < kResources; ++i) {
      seconds[i] += (cost.shares[i] + cost.preempts[i]) * cost.seconds * times;
    }
  }
  Load plus(const Load& other, double times = 1) const {
    Load sum = *this;
    for (std::size_t i = 0; i < kAll; ++i) sum.seconds[i] += other.seconds[i] * times;
    return sum;
  }
};

double size_in_bytes(const Array& array) {
  return static_cast<double>(array.region.bytes);
}

class Estimator {
 public:
  Estimator(const Problem& problem, const Attempt& attempt, const Outlook& outlook)
      : layout_(problem.layout),
        map_(problem.map_of(attempt)),
        workload_(outlook.workload),
        ranks_(problem.layout.ranks()),
        costs_(outlook.machine, layout_.ranks(), {}),
        groups_(workload_.accumulate / map_.lockstep + (workload_.accumulate % map_.lockstep > 0)),
        members_(static_cast<double>(workload_.accumulate) / groups_) {}

  Estimate run() {
    const std::vector<UnitCall>& calls = workload_.calls;
    for (std::size_t i = 0; i < calls.size(); ++i) {
      add_call(calls[i],
               calls[i].continues_block || (i + 1 < calls.size() && calls[i + 1].continues_block));
    }
    for (const Cells& cell : map_.cells) {
      if (!cell.gradient.empty()) add_update(cell);
    }
    for (const Tier home : {Tier::Host, Tier::Nvme}) {
      const double bytes =
          static_cast<double>(map_.activation_homes[home].whole.bytes) * members_ / map_.lockstep;
      move(forward_, bytes, Tier::Device, home);
      move(backward_, bytes, home, Tier::Device);
    }
    const double more = groups_ - 1;
    const Load first_forward = forward_.plus(with_forward_);
    const Load first_backward = backward_.plus(store_, workload_.clips || more > 0 ? 1 : 0);
    const Load later_backward = backward_.plus(add_);
    const Load last_backward = (more > 0 ? later_backward : first_backward).plus(with_backward_);
    const Load first = first_forward.plus(first_backward).plus(before_gradient_);
    const Load all =
        first.plus(forward_.plus(later_backward), more).plus(with_backward_).plus(before_step_);
    double seconds = std::max(first_forward.longest() + first_backward.longest(), first.longest()) +
                     more * (forward_.longest() + later_backward.longest());
    seconds += last_backward.longest() - (more > 0 ? later_backward : first_backward).longest();
    return {std::max(seconds, all.longest()),
            std::accumulate(all.seconds.begin(), all.seconds.end(), 0.0), all.seconds[kDrives]};
  }

 private:
  void move(Load& load, double bytes, Tier from, Tier to, double times = 1) const {
    // A machine without drives has no rate for them, and 0 / 0 would spoil the estimate.
    if (from == to || bytes == 0) return;
    if (from == Tier::Nvme || to == Tier::Nvme) {
      const Cost transfer = costs_.transfer(bytes, to);
      load.seconds[kDrives] += transfer.seconds * times;
      load.add(transfer, times);
      load.add(costs_.checksums(bytes), times);
    }
    if (from == Tier::Device || to == Tier::Device) load.add(costs_.copy(bytes, to), times);
  }

  void exchange(Load& load, const Array& whole) const {
    const Cost collective = costs_.collective(size_in_bytes(whole));
    load.seconds[kFabric] += collective.seconds;
    load.add(collective);
  }

  void add_call(const UnitCall& call, bool in_a_split_block) {
    forward_.add(costs_.compute(call.forward_flops, call.forward_bytes), members_);
    backward_.add(costs_.compute(call.backward_flops, call.backward_bytes), members_);
    for (const std::size_t flat : layout_.flats_of(call.unit)) {
      const Cells& cell = map_.cells[flat];
      Load fetch;
      move(fetch, size_in_bytes(cell.weight), cell.weight.tier(), Tier::Device);
      if (ranks_ > 1 && !map_.resident[call.unit]) {
        exchange(fetch, cell.in_weight_slot);
      }
      forward_ = forward_.plus(fetch);
      if (call.backward_reads_weights) backward_ = backward_.plus(fetch, in_a_split_block ? 2 : 1);
      if (ranks_ > 1 && !map_.replicated[Role::Gradients]) {
        exchange(backward_, cell.in_gradient_slot);
      }
      // The first gradient of a group is copied to the slot, and the others are added to it.
      const double passes = (workload_.copies_gradients ? 2 : 0) + 3 * (members_ - 1);
      backward_.add(costs_.arithmetic(Tier::Device, passes * size_in_bytes(cell.in_gradient_slot)));
      const double gradient = size_in_bytes(cell.gradient);
      const Tier home = cell.gradient.tier();
      if (home == Tier::Device) add_.add(costs_.arithmetic(home, 3 * gradient));
      if (cell.gradient.empty() || home == Tier::Device) continue;
      move(store_, gradient, Tier::Device, home);
      move(add_, gradient, Tier::Device, home);
      move(add_, gradient, home, Tier::Host);
      add_.add(costs_.arithmetic(Tier::Host, 4 * gradient));  // The sum, and then its norm.
    }
  }

  void add_pass(Load& load, const Cells& cell, AdamPass pass, Tier gradient_tier) const {
    const Tier side = memory_of(cell.update_on);
    double touched = 0;
    for (const PlaneSpec& spec : kPlanes) {
      const Array shard = cell.shard_of(spec.plane);
      if (shard.empty() || !spec.read_by(pass)) continue;
      const double bytes = size_in_bytes(shard);
      const Tier home = spec.lasts() ? shard.tier() : gradient_tier;
      move(load, bytes, home, side);
      if (spec.written_by(pass)) move(load, bytes, side, home);
      touched += bytes * (spec.written_by(pass) ? 2 : 1);
      if (spec.plane != Plane::Weight || home == Tier::Device) continue;
      // The update shares its read of the weights with a fetch.
      move(load, bytes, home, side == Tier::Device && workload_.clips ? side : Tier::Host, -1);
    }
    load.add(costs_.update(side, touched, cell, pass));
  }

  void add_update(const Cells& cell) {
    const Tier home = cell.gradient.tier();
    if (!workload_.clips) {
      return add_pass(with_backward_, cell, AdamPass::Whole, groups_ == 1 ? Tier::Device : home);
    }
    const bool one_pass = cell.moments_due == MomentsDue::WithWeights;
    add_pass(with_forward_, cell, one_pass ? AdamPass::Whole : AdamPass::Weights, home);
    if (one_pass) return;
    if (cell.kept_gradient.empty())
      return add_pass(before_gradient_, cell, AdamPass::Moments, home);
    move(before_gradient_, size_in_bytes(cell.kept_gradient), home, Tier::Host);
    move(before_gradient_, size_in_bytes(cell.kept_gradient), Tier::Host,
         cell.kept_gradient.tier());
    add_pass(before_step_, cell, AdamPass::Moments, cell.kept_gradient.tier());
  }

  const Layout& layout_;
  const MemoryMap map_;
  const Workload& workload_;
  const double ranks_;
  const CostModel costs_;
  const int groups_;      // In a step.
  const double members_;  // The micro-batches of a group, on average.

  // In each group. A gradient is stored in the first, and added to in the others.
  Load forward_, backward_, store_, add_;
  // The update, by when it must be done.
  Load with_forward_, before_gradient_, before_step_, with_backward_;
};

}  // namespace

Estimate estimate(const Problem& problem, const Attempt& attempt, const Outlook& outlook) {
  return Estimator(problem, attempt, outlook).run();
}

}  // namespace overspill::detail
