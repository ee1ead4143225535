#include "src/plan/replay.h"

#include <algorithm>
#include <bit>

namespace overspill::detail {
namespace {

/// A control channel on which every other rank makes the same request as this one.
class MirrorControl final : public Control {
 public:
  MirrorControl(int size, VirtualClock& clock) : size_(size), clock_(clock) {}

  int rank() const override { return 0; }
  int size() const override { return size_; }
  std::vector<std::string> exchange(const std::string& message) override {
    clock_.spend(clock_.costs().exchange_seconds());
    return {static_cast<std::size_t>(size_), message};
  }
  void broadcast(std::span<std::byte>, int) override {}
  std::vector<std::string> part(const std::string&, std::chrono::milliseconds) noexcept override {
    return {};
  }

 private:
  int size_;
  VirtualClock& clock_;
};

std::size_t coarseness_for(const Problem& problem, const Attempt& attempt,
                           std::uint64_t most_tiles) {
  std::uint64_t elements = 0;
  for (const Flat& flat : problem.layout.flats()) elements += flat.elements;
  const std::uint64_t tiles = elements / problem.layout.ranks() / attempt.pools.tile_elements;
  return tiles / most_tiles + 1;
}

/// Merges pages until a call has about eight. The same share of the activations is put away.
void coarsen(ActivationPages& pages, const Workload& workload) {
  if (pages.window == 0) return;
  const std::size_t fine = pages_kept(workload, pages.page_bytes);
  const std::size_t factor = std::bit_floor(fine / workload.calls.size() / 8 + 1);
  if (factor == 1) return;
  pages.page_bytes *= factor;
  const std::size_t coarse = pages_kept(workload, pages.page_bytes);
  for (std::size_t* count :
       {&pages.homes[Tier::Host], &pages.homes[Tier::Nvme], &pages.window, &pages.buffers}) {
    *count = round_up(*count * coarse, fine) / fine;
  }
  if (pages.buffers == 1) pages.buffers = 2;  // One coming and one going.
}

/// Rings keep their bytes, as long as they have room for one tile coming and one going.
Attempt coarsened(Attempt attempt, std::size_t coarseness, const Workload& workload) {
  constexpr std::size_t kLeastTiles = 2;
  static const std::size_t kOperands = planes_of({DType::BFloat16}).size();
  PoolSizes& pools = attempt.pools;
  if (coarseness > 1) coarsen(pools.activations, workload);
  pools.tile_elements *= coarseness;
  pools.ahead_buffers /= coarseness;
  for (const auto& [count, for_a_tile] : {std::pair{&pools.fetch_buffers, std::size_t{1}},
                                          {&pools.gradient_buffers, 2},
                                          {&pools.update_buffers, kOperands},
                                          {&pools.drive_update_buffers, kOperands},
                                          {&pools.device_buffers, kOperands}}) {
    *count = std::min(*count, std::max(*count / coarseness, kLeastTiles * for_a_tile));
  }
  return attempt;
}

}  // namespace

Replay::Replay(const Problem& problem, const Attempt& attempt, const Outlook& outlook,
               std::uint64_t most_tiles)
    : workload_(outlook.workload),
      coarseness_(coarseness_for(problem, attempt, most_tiles)),
      map_(problem.map_of(coarsened(attempt, coarseness_, workload_))),
      clock_({outlook.machine, problem.layout.ranks(), {attempt.pools.tile_elements, coarseness_}},
             std::max<std::size_t>(1, problem.config.nvme_dirs.size()), coarseness_),
      control_(problem.layout.ranks() > 1
                   ? std::make_unique<MirrorControl>(problem.layout.ranks(), clock_)
                   : nullptr),
      agreement_(control_.get()),
      schedules_(problem.layout, map_, clock_, agreement_),
      steps_(schedules_),
      passes_(schedules_, steps_, problem.weight_leases(attempt)),
      groups_{Group{trainable_tensors(problem.layout.model())}} {
  const Layout& layout = problem.layout;
  for (std::size_t flat = 0; flat < layout.flats().size(); ++flat) {
    schedules_.updates.restore(flat, std::vector<std::uint64_t>(layout.flat(flat).members.size()),
                               layout.flat(flat).trainable);
  }
  std::vector<bool> seen(layout.units());
  for (const UnitCall& call : workload_.calls) {
    first_call_.push_back(!seen[call.unit]);
    seen[call.unit] = true;
  }
}

Activity Replay::steady_step() {
  step();
  const Activity second = step();
  return left_moments_ ? step() : second;
}

void Replay::synchronize() {
  schedules_.updates.run_all();
  clock_.drain();
}

double compute_seconds(const Outlook& outlook, int ranks) {
  double flops = 0;
  double bytes = 0;
  for (const UnitCall& call : outlook.workload.calls) {
    flops += call.forward_flops + call.backward_flops;
    bytes += call.forward_bytes + call.backward_bytes;
  }
  return CostModel(outlook.machine, ranks, {}).compute(flops, bytes).seconds *
         outlook.workload.accumulate;
}

Activity Replay::step(const std::function<void()>& after_compute) {
  Activity correction = Activity().add(clock_.activity(), -1);
  for (int done = 0; done < workload_.accumulate;) {
    const Activity before = clock_.activity();
    const std::uint64_t moments = clock_.moment_bytes();
    micro_batch(++done == workload_.accumulate, after_compute);
    // Micro-batches between the first and the last are all alike.
    const int alike = workload_.accumulate - 1 - done;
    if (alike <= 0) continue;
    clock_.await_compute();
    if (done > 1) done += repeat_on_paper(alike, before, moments, correction);
  }
  if (workload_.clips) steps_.clip(1, {});
  left_moments_ = workload_.clips && clock_.moment_bytes() > 0;
  workload_.clips ? steps_.step(groups_, {}) : steps_.finish({});
  return clock_.activity().add(correction, 1);
}

/// Counts the micro-batch that has just run up to `most` more times, and returns how many. It stops
/// short where the moments to write would run out, since later micro-batches then differ.
int Replay::repeat_on_paper(int most, const Activity& before, std::uint64_t moments_before,
                            Activity& correction) {
  const std::uint64_t left = clock_.moment_bytes();
  const std::uint64_t progress = moments_before - std::min(moments_before, left);
  const std::uint64_t times = progress == 0 ? most : std::min<std::uint64_t>(most, left / progress);
  const Activity now = clock_.activity();
  correction.add(Activity(now).add(before, -1), static_cast<double>(times));
  // The repeats include the time for these moments, so write them now and subtract that time.
  clock_.await_moments(left - times * progress);
  correction.add(clock_.activity().add(now, -1), -1);
  for (const UnitCall& call : workload_.calls) {
    schedules_.gradients->count_left_out(call.unit, times);
  }
  return static_cast<int>(times);
}

void Replay::micro_batch(bool last, const std::function<void()>& after_compute) {
  const auto use = [&](std::size_t unit, double flops, double bytes) {
    clock_.spend(workload_.seconds_per_fetch);
    const Passes::Fetched fetched = passes_.fetch(unit, {});
    clock_.compute(flops, bytes);
    if (after_compute) after_compute();
    passes_.give_back(fetched);
  };
  const auto copy = [&](const Region& window, std::uint64_t) { clock_.copy(window.bytes); };
  std::vector<std::shared_ptr<const StashTicket>> stashes;
  for (const UnitCall& call : workload_.calls) {
    stashes.push_back(schedules_.activations.put_away(call.kept_bytes, {}, copy));
    use(call.unit, call.forward_flops, call.forward_bytes);
  }
  passes_.end_forward({});
  if (last && !workload_.clips) steps_.begin(groups_);
  for (std::size_t i = workload_.calls.size(); i-- > 0;) {
    const UnitCall& call = workload_.calls[i];
    if (const auto stash = std::move(stashes[i])) schedules_.activations.get_back(*stash, {}, copy);
    if (call.backward_reads_weights) {
      use(call.unit, call.backward_flops, call.backward_bytes);
    } else {
      clock_.compute(call.backward_flops, call.backward_bytes);
    }
    submit(call.unit, first_call_[i]);
  }
  passes_.end_backward({});
}

void Replay::submit(std::size_t unit, bool last) {
  std::vector<bool> used;
  for (const TensorSpec& spec : schedules_.layout.unit(unit).tensors)
    used.push_back(spec.trainable);
  if (!any_of(used)) return;
  const std::vector<const void*> sources(workload_.copies_gradients ? used.size() : 0, this);
  passes_.open_gradients(unit, {}, workload_.copies_gradients);
  passes_.submit(used, sources, last ? Submission::Last : Submission::MoreMayFollow);
}

}  // namespace overspill::detail
