#include "src/plan/replay.h"

#include <algorithm>

namespace overspill::detail {
namespace {

/// Other ranks that want just what this one wants.
class MirrorControl final : public Control {
 public:
  explicit MirrorControl(int size) : size_(size) {}

  int rank() const override { return 0; }
  int size() const override { return size_; }
  std::vector<std::string> exchange(const std::string& message) override {
    return {static_cast<std::size_t>(size_), message};
  }
  void broadcast(std::span<std::byte>, int) override {}
  std::vector<std::string> part(const std::string&, std::chrono::milliseconds) noexcept override {
    return {};
  }

 private:
  int size_;
};

}  // namespace

Replay::Replay(const Layout& layout, const Planned& planned, const Machine& machine,
               const Workload& workload)
    : workload_(workload),
      control_(layout.ranks() > 1 ? std::make_unique<MirrorControl>(layout.ranks()) : nullptr),
      agreement_(control_.get()),
      clock_(machine, layout.ranks()),
      schedules_(layout, planned.map, clock_, agreement_),
      steps_(schedules_),
      passes_(schedules_, steps_, planned.plan.weight_leases),
      groups_{Group{trainable_tensors(layout.model())}} {
  for (std::size_t flat = 0; flat < layout.flats().size(); ++flat) {
    schedules_.updates.restore(flat, std::vector<std::uint64_t>(layout.flat(flat).members.size()),
                               layout.flat(flat).trainable);
  }
}

Activity Replay::steady_step(int micro_batches) {
  step(micro_batches);
  const Activity before = clock_.activity();
  step(micro_batches);
  return clock_.activity().add(before, -1);
}

void Replay::synchronize() {
  schedules_.updates.run_all();
  clock_.drain();
}

double Replay::compute_seconds() const {
  double flops = 0;
  for (const UnitCall& call : workload_.calls) flops += call.forward_flops + call.backward_flops;
  return clock_.compute_seconds(flops * workload_.accumulate);
}

void Replay::step(int micro_batches, const std::function<void()>& after_compute) {
  const auto use = [&](std::size_t unit, double flops) {
    const Passes::Fetched fetched = passes_.fetch(unit, {});
    clock_.compute(flops);
    if (after_compute) after_compute();
    passes_.give_back(fetched);
  };
  const std::vector<UnitCall>& calls = workload_.calls;
  for (int micro = 1; micro <= micro_batches; ++micro) {
    for (const UnitCall& call : calls) use(call.unit, call.forward_flops);
    passes_.end_forward({});
    if (!workload_.clips && micro == micro_batches) steps_.begin(groups_);
    for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
      if (call->backward_reads_weights) {
        use(call->unit, call->backward_flops);
      } else {
        clock_.compute(call->backward_flops);
      }
      submit(call->unit, std::none_of(call + 1, calls.rend(), [&](const UnitCall& earlier) {
               return earlier.unit == call->unit;
             }));
    }
    passes_.end_backward({});
  }
  if (workload_.clips) steps_.clip(1, {});
  workload_.clips ? steps_.step(groups_, {}) : steps_.finish({});
}

void Replay::submit(std::size_t unit, bool last) {
  std::vector<bool> used;
  for (const TensorSpec& spec : schedules_.layout.unit(unit).tensors)
    used.push_back(spec.trainable);
  if (!any_of(used)) return;
  const std::vector<const void*> sources(workload_.copies_gradients ? used.size() : 0, this);
  passes_.open_gradients(unit, {});
  passes_.submit(used, sources, last ? Submission::Last : Submission::MoreMayFollow);
}

}  // namespace overspill::detail
