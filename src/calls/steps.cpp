#include "src/calls/steps.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace overspill::detail {
namespace {

constexpr std::uint64_t kMostSkipsInARow = 10;

/// The smallest `eps` allowed. The kernels count a gradient below 3.5e-18 as zero, and with this
/// `eps` PyTorch would move such a weight by only 0.35% of the learning rate.
constexpr double kLeastEps = 1e-15;

kernels::Form form_of(const Group& group) {
  using kernels::Form;
  switch (group.rule) {
    case Rule::AdamW:
      return Form::AdamW;
    case Rule::Adam:
      return group.weight_decay == 0 ? Form::AdamW : Form::Adam;
    case Rule::Sgd:
      if (group.momentum == 0) return Form::Sgd;
      return group.nesterov ? Form::NesterovSgd : Form::MomentumSgd;
    case Rule::Own:
      return Form::None;
  }
  throw ConfigError("A group's rule is none of Rule's values. Use one of those.");
}

kernels::AdamSettings settings_of(const Group& group, MomentType moments) {
  const kernels::Form form = form_of(group);
  if (group.rule == Rule::Own) return {0, 0, 0, 0, 0, form};
  const auto require = [&](bool holds, const char* name, double value, const char* range) {
    if (!holds || !std::isfinite(value)) {
      const char* rule =
          std::array{"AdamW", "Adam", "SGD"}.at(static_cast<std::size_t>(group.rule));
      throw ConfigError(fmt::format("{}'s {} is {}. It must be {}.", rule, name, value, range));
    }
  };
  require(group.lr >= 0, "lr", group.lr, "0 or more");
  require(group.weight_decay >= 0, "weight_decay", group.weight_decay, "0 or more");
  if (group.rule == Rule::Sgd) {
    require(group.momentum >= 0, "momentum", group.momentum, "0 or more");
    require(true, "dampening", group.dampening, "finite");
    if (moments != MomentType::Float32) {
      throw ConfigError("Compact moments are only for Adam and AdamW. Leave moments out for SGD.");
    }
    return {group.lr,        group.momentum, 0, 0, group.weight_decay, form,
            group.dampening, group.maximize};
  }
  require(group.eps >= kLeastEps, "eps", group.eps,
          "1e-15 or more, since the engine counts gradients below 3.5e-18 as zero");
  require(group.beta1 >= 0 && group.beta1 < 1, "beta1", group.beta1, "at least 0 and below 1");
  require(group.beta2 >= 0 && group.beta2 < 1, "beta2", group.beta2, "at least 0 and below 1");
  return {group.lr,           group.beta1, group.beta2, group.eps,
          group.weight_decay, form,        0,           group.maximize};
}

double norm_of(const std::vector<double>& squares) {
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void mix(std::size_t& hash, std::size_t more) {
  hash = (hash ^ more) * 0x100000001b3ULL + 1;
}

std::string label_of(const char* call, std::size_t fingerprint) {
  return fmt::format("{} (groups and settings {:08x})", call,
                     (fingerprint >> 32 ^ fingerprint) & ~0U);
}

}  // namespace

Steps::Steps(Schedules& schedules) : s_(schedules), updated_(schedules.layout.units()) {
  for (const Flat& flat : s_.layout.flats()) {
    leftovers_.emplace_back(flat.members.size());
    used_elsewhere_.emplace_back(flat.members.size());
  }
}

Steps::StepSpec Steps::read_groups(std::span<const Group> groups) const {
  StepSpec spec;
  for (const Flat& flat : s_.layout.flats()) spec.settings.emplace_back(flat.members.size());
  for (const Group& group : groups) {
    const kernels::AdamSettings given = settings_of(group, s_.map.moments);
    std::size_t values = static_cast<std::size_t>(given.form) * 2 + (given.maximize ? 1 : 0);
    for (const double value :
         {given.lr, given.beta1, given.beta2, given.eps, given.weight_decay, given.dampening}) {
      mix(values, std::hash<double>{}(value));
    }
    for (const TensorId id : group.tensors) {
      const auto [flat, member] = s_.layout.position(id);
      auto& setting = spec.settings[flat][member];
      if (setting) {
        throw ConfigError(fmt::format("Tensor '{}' is in a step's groups twice. List it once.",
                                      s_.layout.tensor(id).name));
      }
      if (spec_of(given.form).moments > s_.layout.flat(flat).moment_count) {
        throw ConfigError(fmt::format(
            "Adam needs two moments for '{}', and the plan has room for one. Set algorithm=adamw.",
            s_.layout.tensor(id).name));
      }
      setting = given;
      spec.tensors.push_back(id);
      // A sum, since ranks may list the same tensors in different orders.
      spec.fingerprint += std::hash<std::string>{}(s_.layout.tensor(id).name) * (values | 1);
    }
  }
  return spec;
}

void Steps::require_ready(const char* call) const {
  if (in_backward()) {
    throw UsageError(fmt::format("{} cannot be used in a step that runs inside backward.", call));
  }
}

void Steps::require_no_leases(const char* call) const {
  if (s_.weights.any_pinned()) {
    throw UsageError(fmt::format("Give back every lease on weights before {}.", call));
  }
}

std::size_t Steps::drop_history() const {
  return s_.gradients->holds_other_ranks_gradients() ? drops_ : 0;
}

bool Steps::has_gradient(Position at) const {
  return s_.gradients->used(at.flat)[at.member] || used_elsewhere_[at.flat][at.member];
}

void Steps::meet_after_backward() {
  const char* label = "the end of a backward pass";
  if (s_.gradients->holds_other_ranks_gradients()) {
    s_.agreement.meet(label);
    return;
  }
  std::vector<bool> flags;
  for (std::size_t flat = 0; flat < used_elsewhere_.size(); ++flat) {
    const std::vector<bool>& used = s_.gradients->used(flat);
    flags.insert(flags.end(), used.begin(), used.end());
  }
  flags = unite_flags(s_.agreement.meet(label, pack_flags(flags)), flags.size());
  auto next = flags.begin();
  for (std::vector<bool>& used : used_elsewhere_) {
    std::copy_n(next, used.size(), used.begin());
    next += std::ssize(used);
  }
}

bool Steps::gradient_is_defined(Position at) const {
  return has_gradient(at) || leftovers_[at.flat][at.member] != Leftover::None;
}

std::string Steps::own_totals() {
  std::string mine(s_.map.totals.bytes, 0);
  s_.on_host({s_.map.totals},
             [&](auto bytes) { std::memcpy(mine.data(), bytes.data(), bytes.size()); });
  return mine;
}

Steps::ShardSums Steps::share_totals(const std::string& label, const std::string& mine) {
  std::vector<std::string> all = s_.agreement.meet(label, mine);
  all.resize(s_.map.shards);
  ShardSums sums;
  for (const std::string& totals : all) {
    std::vector<double>& of_shard = sums.emplace_back(s_.layout.flats().size());
    totals.copy(reinterpret_cast<char*>(of_shard.data()), of_shard.size() * sizeof(double));
  }
  return sums;
}

/// The sums of squares of the gradients, by shard and flat, the same on every rank.
Steps::ShardSums Steps::shard_sums(const std::string& label, Stream stream) {
  s_.schedule.set_caller(stream);
  s_.gradients->complete(label);
  s_.gradients->measure_edited();
  const std::string mine = own_totals();
  s_.runtime.fence(stream);

  std::size_t held = drop_history();
  for (std::size_t flat = 0; flat < leftovers_.size(); ++flat) {
    mix(held, std::hash<std::vector<bool>>{}(s_.gradients->used(flat)));
    for (const Leftover left : leftovers_[flat]) mix(held, left == Leftover::Zeros ? 1 : 0);
  }
  mix(held, scalings_);
  return share_totals(
      fmt::format("the norm (zero_grad history and factors {:08x})", (held >> 32 ^ held) & ~0U),
      mine);
}

/// The squared norm of each flat's mean gradient.
std::vector<double> Steps::squared_norms(const ShardSums& sums) const {
  std::vector<double> squares(s_.layout.flats().size());
  for (std::size_t flat = 0; flat < squares.size(); ++flat) {
    if (!s_.gradients->any_used(flat)) continue;
    for (const std::vector<double>& shard : sums) squares[flat] += shard[flat];
    squares[flat] *= s_.gradients->scale(flat) * s_.gradients->scale(flat);
  }
  return squares;
}

std::vector<double> Steps::squares_by_flat(const std::string& label, Stream stream) {
  return squared_norms(shard_sums(label, stream));
}

void Steps::scale(std::span<const TensorId> tensors, std::span<const double> factors) {
  require_ready("scale_gradients");
  if (tensors.size() != factors.size()) {
    throw ConfigError("scale_gradients takes one factor for each tensor.");
  }
  std::map<std::size_t, std::vector<double>> by_flat;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto [flat, member] = s_.layout.position(tensors[i]);
    by_flat.try_emplace(flat, leftovers_[flat].size(), 1.0).first->second[member] *= factors[i];
  }
  for (const auto& [flat, of_members] : by_flat) {
    for (const double factor : of_members) {
      mix(scalings_, std::isnan(factor) ? 0 : std::hash<double>{}(factor));
    }
    s_.gradients->multiply(flat, of_members);
  }
}

double Steps::clip(double max_norm, Stream stream) {
  require_ready("Clipping");
  if (!(max_norm >= 0)) {
    throw ConfigError(fmt::format("max_norm is {}. It must be 0 or more.", max_norm));
  }
  const double norm =
      norm_of(squared_norms(shard_sums(fmt::format("clip_grad_norm({})", max_norm), stream)));
  if (std::isfinite(norm)) s_.gradients->multiply(std::min(1.0, max_norm / (norm + 1e-6)));
  return norm;
}

/// Zeros are written only now, since backward usually brings a real gradient first.
void Steps::add_zero_gradients(std::size_t flat, const StepSpec& spec) {
  std::vector<bool> members(leftovers_[flat].size());
  for (std::size_t member = 0; member < members.size(); ++member) {
    members[member] = leftovers_[flat][member] == Leftover::Zeros && spec.settings[flat][member];
  }
  if (any_of(members)) s_.gradients->add_zeros(flat, members);
}

void Steps::record(std::size_t flat, const StepSpec& spec) {
  if (s_.updates.record(flat, spec.settings, s_.gradients->used(flat), s_.gradients->scale(flat))) {
    s_.weights.invalidate(flat);
  }
}

void Steps::consume(const StepSpec& spec) {
  for (const TensorId id : spec.tensors) {
    const auto [flat, member] = s_.layout.position(id);
    if (s_.gradients->used(flat)[member]) leftovers_[flat][member] = Leftover::Consumed;
  }
  clear(spec.tensors, Reset::Drop);
}

void Steps::conclude(const StepSpec& spec) {
  consume(spec);
  phase_ = Phase::BetweenSteps;
  s_.order.stepped();
  s_.gradients->stepped();
  s_.update_queue.restart(s_.order.rest_of_step());
  s_.prefetch([](std::size_t) { return true; });
  s_.update_queue.advance();
}

StepResult Steps::step(std::span<const Group> groups, Stream stream) {
  require_ready("step");
  require_no_leases("step");
  const StepSpec spec = read_groups(groups);
  settle_counts();
  const double norm =
      norm_of(squared_norms(shard_sums(label_of("step", spec.fingerprint), stream)));
  const bool skipped = !std::isfinite(norm);
  for (std::size_t flat = 0; !skipped && flat < s_.layout.flats().size(); ++flat) {
    add_zero_gradients(flat, spec);
    if (s_.gradients->any_used(flat)) record(flat, spec);
  }
  conclude(spec);
  ++(skipped ? skipped_ : steps_);
  skipped_in_a_row_ = skipped ? skipped_in_a_row_ + 1 : 0;
  if (skipped_in_a_row_ >= kMostSkipsInARow) {
    throw NonFiniteError(fmt::format(
        "{} steps in a row had gradients that are not finite, and were skipped. The state is "
        "intact. Check the data and the loss, or lower the learning rate.",
        skipped_in_a_row_));
  }
  return {norm, skipped};
}

void Steps::begin(std::span<const Group> groups) {
  require_ready("begin_step");
  StepSpec spec = read_groups(groups);
  settle_counts();
  s_.agreement.meet(label_of("a step inside backward", spec.fingerprint));
  s_.gradients->measure_edited();
  running_ = std::move(spec);
  phase_ = Phase::InBackward;
}

bool Steps::consumes(std::size_t flat, const std::vector<bool>& used) const {
  if (!in_backward()) return false;
  for (std::size_t member = 0; member < used.size(); ++member) {
    if (used[member] && !running_.settings[flat][member]) return false;
  }
  return true;
}

void Steps::update_in_backward(std::size_t unit, const InSlot& in_slot) {
  std::vector<std::pair<std::size_t, UpdateRoute>> routes;
  // Collect all routes before any update, because updating one flat frees the slot that holds the
  // others.
  for (const std::size_t flat : s_.layout.trainable_flats_of(unit)) {
    s_.updates.take_counted(flat);  // That list is from an earlier step.
    add_zero_gradients(flat, running_);
    if (!s_.gradients->any_used(flat)) continue;
    UpdateRoute route{.weight_from = s_.weights.copy_of_shard(flat), .only_if_finite = true};
    if (const auto found = in_slot.find(flat); found != in_slot.end())
      route.gradient = found->second;
    routes.emplace_back(flat, route);
  }
  for (const auto& [flat, route] : routes) {
    record(flat, running_);
    s_.updates.run_in_one_pass(flat, route);
  }
  updated_[unit] = true;
  ++updates_in_backward_;
}

/// Each shard has taken or skipped its update by its own sum. A tensor counts the step unless all
/// of its shards skipped it. See `MissedSteps` for those that did.
void Steps::correct_counts(const std::vector<bool>& units, const ShardSums& sums) {
  for (std::size_t flat = 0; flat < s_.layout.flats().size(); ++flat) {
    const Flat& tensors = s_.layout.flat(flat);
    if (!units[tensors.unit]) continue;
    const std::uint64_t size = tensors.elements / sums.size();
    for (const std::size_t member : s_.updates.take_counted(flat)) {
      const Extent extent = tensors.members[member].extent;
      bool taken = extent.count == 0;
      std::vector<std::size_t> skipped;
      for (std::size_t shard = 0; shard < sums.size(); ++shard) {
        if (extent.overlap({shard * size, size}).count == 0) continue;
        if (std::isfinite(sums[shard][flat])) {
          taken = true;
        } else {
          skipped.push_back(shard);
        }
      }
      if (!taken) {
        s_.updates.uncount({flat, member});
        continue;
      }
      for (const std::size_t shard : skipped) s_.updates.missed_steps(flat).add(member, shard, 1);
    }
  }
}

void Steps::settle_counts() {
  if (const std::optional<Unconfirmed> open = std::exchange(unconfirmed_, std::nullopt)) {
    correct_counts(open->units, share_totals("the end of an abandoned step", open->totals));
  }
}

StepResult Steps::finish(Stream stream) {
  if (!in_backward()) throw UsageError("finish_step needs a begin_step before it.");
  require_no_leases("finish_step");
  const ShardSums sums = shard_sums("the end of a step inside backward", stream);
  const std::vector<double> squares = squared_norms(sums);
  const StepSpec spec = std::exchange(running_, {});
  correct_counts(updated_, sums);
  std::vector<std::size_t> spoiled;
  for (std::size_t flat = 0; flat < squares.size(); ++flat) {
    const std::size_t unit = s_.layout.flat(flat).unit;
    if (!std::isfinite(squares[flat])) {
      spoiled.push_back(unit);
    } else if (!updated_[unit]) {
      add_zero_gradients(flat, spec);
      if (s_.gradients->any_used(flat)) record(flat, spec);
    }
  }
  updated_.assign(updated_.size(), false);
  conclude(spec);
  if (!spoiled.empty()) {
    ++skipped_;
    throw NonFiniteError(fmt::format(
        "The step was partial: the gradients of '{}'{} were not finite. Those shards kept their "
        "state, and the rest were updated, so training can go on. A plain step() skips such a "
        "step as a whole.",
        s_.layout.unit(spoiled.back()).name, spoiled.size() > 1 ? " and of units before it" : ""));
  }
  ++steps_;
  skipped_in_a_row_ = 0;
  return {norm_of(squares), false};
}

void Steps::abandon() {
  if (!in_backward()) return;
  for (std::size_t unit = 0; unit < updated_.size(); ++unit) {
    // Avoid a deadlock: the unit's update waits for its lease to end, and `own_totals` below may
    // wait for that update.
    if (updated_[unit] && s_.weights.pinned(unit)) require_no_leases("abandon_step");
  }
  phase_ = Phase::BetweenSteps;
  if (!any_of(updated_)) return;
  // The other ranks may not have failed yet, so they hear of this rank's totals later.
  unconfirmed_ = {std::exchange(updated_, std::vector<bool>(updated_.size())), own_totals()};
  if (s_.layout.ranks() == 1) settle_counts();
  consume(std::exchange(running_, {}));
  ++skipped_;
}

void Steps::restart() {
  phase_ = Phase::BetweenSteps;
  zero_grad(trainable_tensors(s_.layout.model()), Reset::Drop);
  unconfirmed_.reset();
  scalings_ = drops_ = skipped_in_a_row_ = 0;
}

void Steps::clear(std::span<const TensorId> tensors, Reset reset) {
  std::map<std::size_t, std::vector<bool>> members;
  for (const TensorId id : tensors) {
    const auto [flat, member] = s_.layout.position(id);
    if (reset == Reset::Drop) used_elsewhere_[flat][member] = false;
    if (!s_.gradients->used(flat)[member]) continue;
    members.try_emplace(flat, s_.gradients->used(flat).size()).first->second[member] = true;
  }
  for (const auto& [flat, flags] : members) s_.gradients->clear(flat, flags, reset == Reset::Drop);
  drops_ += members.empty() ? 0 : 1;
}

void Steps::zero_grad(std::span<const TensorId> tensors, Reset reset) {
  if (in_backward())
    throw UsageError("zero_grad cannot be used in a step that runs inside backward.");
  clear(tensors, reset);
  for (const TensorId id : tensors) {
    const auto [flat, member] = s_.layout.position(id);
    Leftover& left = leftovers_[flat][member];
    left = reset == Reset::Drop || left == Leftover::None ? Leftover::None : Leftover::Zeros;
  }
}

void Steps::note_submission() {
  s_.update_queue.stop_waiting_for_fetches();
  s_.update_queue.advance();
  if (phase_ != Phase::BetweenSteps) return;
  phase_ = Phase::Accumulating;
  s_.updates.read_ahead();
}

void Steps::report(Stats& stats) const {
  stats.steps = steps_;
  stats.skipped_steps = skipped_;
  stats.updates_in_backward = updates_in_backward_;
}

}  // namespace overspill::detail
