#include "src/plan/replay.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "nvme/io_queue.h"
#include "src/plan/assumptions.h"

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

/// Rounds up.
std::uint64_t times(std::uint64_t count, double factor) {
  return static_cast<std::uint64_t>(std::ceil(static_cast<double>(count) * factor));
}

std::size_t coarseness_for(const Problem& problem, const Attempt& attempt,
                           std::uint64_t most_tiles) {
  std::uint64_t elements = 0;
  for (const Flat& flat : problem.layout.flats()) elements += flat.elements;
  const std::uint64_t tiles = elements / problem.layout.ranks() / attempt.pools.tile_elements;
  return tiles / most_tiles + 1;
}

/// Merges the pages of `merged` micro-batches, and then with `shorten` until a call has about
/// eight. The same share of the activations is put away, and the window holds as many calls.
void coarsen(ActivationPages& pages, const Workload& workload, double merged, bool shorten) {
  if (pages.window == 0) return;
  const std::size_t fine = pages_kept(workload, pages.page_bytes);
  const std::size_t factor = shorten ? std::bit_floor(fine / workload.calls.size() / 8 + 1) : 1;
  pages.page_bytes *= factor;
  const std::size_t coarse = pages_kept(workload, pages.page_bytes);
  for (std::size_t* count :
       {&pages.homes[Tier::Host], &pages.homes[Tier::Nvme], &pages.window, &pages.buffers}) {
    *count = round_up(*count * coarse, fine) / fine;
  }
  pages.page_bytes = round_up(times(pages.page_bytes, merged), nvme::kAlignment);
  for (const Tier tier : {Tier::Host, Tier::Nvme}) {
    pages.homes[tier] = times(pages.homes[tier], 1 / merged);
  }
  if (factor > 1 && pages.buffers == 1) pages.buffers = 2;  // One coming and one going.
}

/// Rings keep their bytes, as long as they have room for one tile coming and one going.
Attempt coarsened(Attempt attempt, std::size_t coarseness, const Workload& workload,
                  int most_members) {
  constexpr std::size_t kLeastTiles = 2;
  static const std::size_t kOperands = planes_of({DType::BFloat16}).size();
  PoolSizes& pools = attempt.pools;
  const int members = std::min(pools.lockstep, workload.accumulate);
  coarsen(pools.activations, workload, std::max(1.0, static_cast<double>(members) / most_members),
          coarseness > 1 || members > 1);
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

std::array<Group, 2> groups_for(const Layout& layout, Algorithm algorithm) {
  std::array groups{Group{}, Group{.rule = Rule::Own}};
  if (algorithm == Algorithm::Sgd) groups[0] = {.rule = Rule::Sgd, .momentum = 0.9};
  for (const TensorId id : trainable_tensors(layout.model())) {
    groups.at(is_for_muon(layout.tensor(id), algorithm) ? 1 : 0).tensors.push_back(id);
  }
  return groups;
}

/// Five rounds of Newton-Schulz, with three products each, on each matrix of a stack.
double muon_flops(const TensorSpec& tensor) {
  const auto [m, n] = std::minmax(
      {static_cast<double>(tensor.shape.end()[-2]), static_cast<double>(tensor.shape.back())});
  return 5 * (4 * m + 2 * m * m / n) * static_cast<double>(tensor.elements());
}

}  // namespace

Replay::Replay(const Problem& problem, const Attempt& attempt, const Outlook& outlook,
               std::uint64_t most_tiles, int most_members)
    : workload_(outlook.workload),
      lockstep_(attempt.pools.lockstep),
      most_members_(most_members),
      coarseness_(coarseness_for(problem, attempt, most_tiles)),
      map_(problem.map_of(coarsened(attempt, coarseness_, workload_, most_members))),
      clock_({outlook.machine, problem.layout.ranks(), {attempt.pools.tile_elements, coarseness_}},
             std::max<std::size_t>(1, problem.config.nvme_dirs.size()), coarseness_),
      control_(problem.layout.ranks() > 1
                   ? std::make_unique<MirrorControl>(problem.layout.ranks(), clock_)
                   : nullptr),
      agreement_(control_.get()),
      schedules_(problem.layout, map_, clock_, agreement_),
      steps_(schedules_),
      passes_(schedules_, steps_, problem.weight_leases(attempt)),
      whole_arrays_(schedules_, steps_,
                    [this](void*, const void*, std::size_t bytes, Stream) { clock_.copy(bytes); }),
      groups_(groups_for(problem.layout, problem.config.algorithm)) {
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
  const int groups = (workload_.accumulate - 1) / lockstep_ + 1;
  for (int done = 0; done < groups;) {
    const Activity before = clock_.activity();
    const std::uint64_t moments = clock_.moment_bytes();
    const int size = std::min(lockstep_, workload_.accumulate - done * lockstep_);
    run_group(size, ++done == groups, after_compute);
    // Groups between the first and the last are all alike.
    const int alike = groups - 1 - done;
    if (alike <= 0) continue;
    clock_.await_compute();
    if (done > 1) done += repeat_on_paper(alike, before, moments, correction);
  }
  if (workload_.clips) steps_.clip(1, {});
  run_muon();
  left_moments_ = workload_.clips && clock_.moment_bytes() > 0;
  workload_.clips ? steps_.step(groups_, {}) : steps_.finish({});
  return clock_.activity().add(correction, 1);
}

/// Divides the matrices as `waves_of` in own_steps.py does. All ranks wait for the busiest.
void Replay::run_muon() {
  constexpr double kBytesForAnElement = 110;  // In PyTorch's passes, with the masters' conversions.
  constexpr double kSecondsForATensor = 1e-3;  // Of Python.
  const Layout& layout = schedules_.layout;
  std::map<std::size_t, std::vector<TensorId>> units;
  for (const TensorId id : groups_[1].tensors) {
    if (steps_.has_gradient(layout.position(id))) units[id.unit].push_back(id);
  }
  std::vector<std::vector<TensorId>> waves;
  for (const auto& [unit, matrices] : units) {
    std::vector<TensorId> joined = waves.empty() ? std::vector<TensorId>{} : waves.back();
    joined.insert(joined.end(), matrices.begin(), matrices.end());
    std::uint64_t total = 0;
    std::uint64_t largest = 0;
    for (const TensorId id : joined) {
      total += layout.tensor(id).elements();
      largest = std::max(largest, layout.tensor(id).elements());
    }
    if (waves.empty() || total > largest * layout.ranks()) {
      waves.push_back(matrices);
    } else {
      waves.back() = joined;
    }
  }
  waves.emplace_back();
  for (std::size_t wave = 0; wave + 1 < waves.size(); ++wave) {
    const std::vector<TensorId>& matrices = waves[wave];
    const std::vector<WholeArray> out = arrays_for_muon(matrices, true);
    whole_arrays_.copy_out(out, arrays_for_muon(waves[wave + 1], true), {});
    for (const WholeArray& array : out) {
      if (array.part != Part::Weight || array.memory == nullptr) continue;
      const TensorSpec& tensor = layout.tensor(array.tensor);
      clock_.spend(kSecondsForATensor);
      clock_.compute(muon_flops(tensor),
                     kBytesForAnElement * static_cast<double>(tensor.elements()));
    }
    whole_arrays_.copy_in(arrays_for_muon(matrices, false), {});
  }
}

/// Those of the busiest rank have memory, which nothing reads.
std::vector<WholeArray> Replay::arrays_for_muon(std::span<const TensorId> matrices,
                                                bool going_out) {
  const Layout& layout = schedules_.layout;
  std::vector<TensorId> by_size(matrices.begin(), matrices.end());
  std::ranges::stable_sort(by_size, std::greater(),
                           [&](TensorId id) { return layout.tensor(id).elements(); });
  std::vector<std::uint64_t> loads(static_cast<std::size_t>(layout.ranks()));
  std::vector<std::ptrdiff_t> owners;
  for (const TensorId id : by_size) {
    const auto least = std::ranges::min_element(loads);
    *least += layout.tensor(id).elements();
    owners.push_back(least - loads.begin());
  }
  const std::ptrdiff_t busiest = std::ranges::max_element(loads) - loads.begin();
  std::vector<WholeArray> arrays;
  for (std::size_t i = 0; i < by_size.size(); ++i) {
    const Cells& cell = map_.cells[layout.position(by_size[i]).flat];
    for (const auto& [part, plane] : {std::pair{Part::Weight, Plane::Weight},
                                      {Part::Remainder, Plane::Remainder},
                                      {Part::Gradient, Plane::Gradient},
                                      {Part::FirstMoment, Plane::ExpAvg}}) {
      if (cell[plane].empty() || (part == Part::Gradient && !going_out)) continue;
      arrays.push_back({by_size[i], part,
                        cell[plane].bytes_of(layout.tensor(by_size[i]).elements()),
                        owners[i] == busiest ? this : nullptr});
    }
  }
  return arrays;
}

/// Counts the group that has just run up to `most` more times, and returns how many. It stops
/// short where the moments to write would run out, since later groups then differ.
int Replay::repeat_on_paper(int most, const Activity& before, std::uint64_t moments_before,
                            Activity& correction) {
  const std::uint64_t left = clock_.moment_bytes();
  const std::uint64_t progress = moments_before - std::min(moments_before, left);
  const std::uint64_t repeats =
      progress == 0 ? most : std::min<std::uint64_t>(most, left / progress);
  const Activity now = clock_.activity();
  correction.add(Activity(now).add(before, -1), static_cast<double>(repeats));
  // The repeats include the time for these moments, so write them now and subtract that time.
  clock_.await_moments(left - repeats * progress);
  correction.add(clock_.activity().add(now, -1), -1);
  for (const UnitCall& call : workload_.calls) {
    schedules_.gradients->count_left_out(call.unit, repeats);
  }
  return static_cast<int>(repeats);
}

/// The order is that of Python's `Engine.accumulate`. Each member takes the last call's backward
/// right after its forward, so that only one has logits.
void Replay::run_group(int size, bool last, const std::function<void()>& after_compute) {
  const std::vector<UnitCall>& calls = workload_.calls;
  const auto count = static_cast<std::size_t>(std::min(size, most_members_));
  Members members{count, size / static_cast<double>(count), after_compute};
  members.stashes.resize(calls.size() * count);
  const std::size_t head = calls.size() - 1;
  for (std::size_t call = 0; call < head; ++call) {
    for (std::size_t member = 0; member < count; ++member) forward(members, call, member);
  }
  for (std::size_t member = 0; member < count; ++member) {
    forward(members, head, member);
    passes_.end_forward({});
    if (last && member + 1 == count && !workload_.clips) steps_.begin(groups_);
    backward(members, head, member, false);
  }
  for (std::size_t end = head; end > 0;) {
    std::size_t first = end - 1;
    while (first > 0 && calls[first].continues_block) --first;
    backward_through_block(members, first, std::exchange(end, first));
  }
  passes_.end_backward({});
}

void Replay::use(const Members& members, std::size_t unit, double flops, double bytes) {
  const double turn = members.count > 1 ? workload_.seconds_per_turn : 0;
  clock_.spend((workload_.seconds_per_fetch + turn) * members.weight);
  const Passes::Fetched fetched = passes_.fetch(unit, {});
  clock_.compute(flops * members.weight, bytes * members.weight);
  if (members.after_compute) members.after_compute();
  passes_.give_back(fetched);
}

void Replay::forward(Members& members, std::size_t call, std::size_t member) {
  const UnitCall& work = workload_.calls[call];
  members.stashes[call * members.count + member] = schedules_.activations.put_away(
      times(work.kept_bytes, members.weight), {},
      [&](const Region& window, std::uint64_t) { clock_.copy(window.bytes); }, {call, member});
  use(members, work.unit, work.forward_flops, work.forward_bytes);
}

void Replay::get_back(Members& members, std::size_t call, std::size_t member) {
  if (const auto stash = std::move(members.stashes[call * members.count + member])) {
    schedules_.activations.get_back(
        *stash, {}, [&](const Region& window, std::uint64_t) { clock_.copy(window.bytes); });
  }
}

void Replay::backward_through_block(Members& members, std::size_t first, std::size_t end) {
  const bool is_split = end - first > 1;
  for (std::size_t call = first; is_split && call < end; ++call) {
    const UnitCall& work = workload_.calls[call];
    for (std::size_t member = 0; member < members.count; ++member) {
      get_back(members, call, member);
      use(members, work.unit, std::min(work.forward_flops, work.backward_flops),
          std::min(work.forward_bytes, work.backward_bytes));
    }
  }
  for (std::size_t call = end; call-- > first;) {
    for (std::size_t member = 0; member < members.count; ++member) {
      backward(members, call, member, is_split);
    }
  }
}

void Replay::backward(Members& members, std::size_t call, std::size_t member, bool was_recomputed) {
  const UnitCall& work = workload_.calls[call];
  get_back(members, call, member);
  const double flops =
      std::max(0.0, work.backward_flops - (was_recomputed ? work.forward_flops : 0));
  const double bytes =
      std::max(0.0, work.backward_bytes - (was_recomputed ? work.forward_bytes : 0));
  if (work.backward_reads_weights) {
    use(members, work.unit, flops, bytes);
  } else {
    clock_.compute(flops * members.weight, bytes * members.weight);
  }

  std::vector<bool> used;
  for (const TensorSpec& spec : schedules_.layout.unit(work.unit).tensors) {
    used.push_back(spec.trainable);
  }
  if (!any_of(used)) return;
  // Each micro-batch that the member stands for reads its gradient, and adds it to the sum.
  for (const std::size_t flat : schedules_.layout.trainable_flats_of(work.unit)) {
    const auto sum = static_cast<double>(map_.cells[flat].in_gradient_slot.region.bytes);
    if (members.weight > 1) clock_.compute(0, 3 * sum * (members.weight - 1));
  }
  const std::vector<const void*> sources(workload_.copies_gradients ? used.size() : 0, this);
  passes_.open_gradients(work.unit, {}, workload_.copies_gradients);
  const Submission closing = first_call_[call] ? Submission::Last : Submission::MoreMayFollow;
  passes_.submit(used, sources, member + 1 < members.count ? Submission::Hold : closing);
}

}  // namespace overspill::detail
