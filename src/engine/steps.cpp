#include "src/engine/steps.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace overspill::detail {
namespace {

constexpr std::uint64_t kMostSkipsInARow = 10;

void validate(const Group& group) {
  const auto require = [](bool holds, const char* name, double value, const char* range) {
    if (!holds || !std::isfinite(value)) {
      throw ConfigError(fmt::format("AdamW's {} is {}. It must be {}.", name, value, range));
    }
  };
  require(group.lr >= 0, "lr", group.lr, "0 or more");
  require(group.eps >= 0, "eps", group.eps, "0 or more");
  require(group.weight_decay >= 0, "weight_decay", group.weight_decay, "0 or more");
  require(group.beta1 >= 0 && group.beta1 < 1, "beta1", group.beta1, "at least 0 and below 1");
  require(group.beta2 >= 0 && group.beta2 < 1, "beta2", group.beta2, "at least 0 and below 1");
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

Steps::Steps(Context& context) : c_(context), updated_(context.layout.units()) {}

Steps::Recipe Steps::read_groups(std::span<const Group> groups) const {
  Recipe recipe;
  for (const Flat& flat : c_.layout.flats()) recipe.settings.emplace_back(flat.members.size());
  for (const Group& group : groups) {
    validate(group);
    std::size_t values = 0;
    for (const double value : {group.lr, group.beta1, group.beta2, group.eps, group.weight_decay}) {
      mix(values, std::hash<double>{}(value));
    }
    for (const TensorId id : group.tensors) {
      const auto [flat, member] = c_.layout.position(id);
      auto& setting = recipe.settings[flat][member];
      if (setting) {
        throw ConfigError(fmt::format("Tensor '{}' is in a step's groups twice. List it once.",
                                      c_.layout.tensor(id).name));
      }
      setting = {group.lr, group.beta1, group.beta2, group.eps, group.weight_decay};
      recipe.tensors.push_back(id);
      // A sum, since ranks may list the same tensors in different orders.
      recipe.fingerprint += std::hash<std::string>{}(c_.layout.tensor(id).name) * (values | 1);
    }
  }
  return recipe;
}

void Steps::require_ready(const char* call) const {
  if (torn_) {
    throw UsageError(
        "A step inside backward was cut short after some of the weights had been updated, so they "
        "are between two steps. They can still be exported. To train on, load a checkpoint.");
  }
  if (running_) {
    throw UsageError(fmt::format("{} cannot be used in a step that runs inside backward.", call));
  }
}

void Steps::require_no_leases(const char* call) const {
  if (c_.weights.any_pinned()) {
    throw UsageError(fmt::format("Give back every lease on weights before {}.", call));
  }
}

/// Also waits until every rank has finished its backward pass, so that the gradients are final.
void Steps::settle_replicas(const std::string& label) {
  const std::size_t flats = c_.layout.flats().size();
  std::vector<bool> flags;
  for (std::size_t flat = 0; c_.map.replicated.gradients && flat < flats; ++flat) {
    flags.push_back(c_.gradients.unsettled(flat));
    flags.insert(flags.end(), c_.gradients.used(flat).begin(), c_.gradients.used(flat).end());
  }
  flags = unite_flags(c_.agreement.meet(label, pack_flags(flags)), flags.size());
  auto next = flags.begin();
  for (std::size_t flat = 0; next != flags.end(); ++flat) {
    const bool unsettled = *next++;
    const auto first = std::exchange(next, next + std::ssize(c_.gradients.used(flat)));
    if (unsettled) c_.gradients.settle(flat, GradientSlot(c_.gradients).index(), {first, next});
  }
}

/// The sums of squares of the gradients, by shard and flat, the same on every rank.
Steps::ShardSums Steps::shard_sums(const std::string& label, Stream stream) {
  c_.schedule.set_caller(stream);
  settle_replicas(label);
  const std::size_t flats = c_.layout.flats().size();
  std::string mine(c_.map.totals.bytes, 0);
  c_.on_host({c_.map.totals},
             [&](auto bytes) { std::memcpy(mine.data(), bytes.data(), bytes.size()); });
  c_.runtime.fence(stream);

  // A rank that dropped gradients alone has dropped its shard of everybody's.
  std::size_t held = c_.map.replicated.gradients ? 0 : drops_;
  for (std::size_t flat = 0; flat < flats; ++flat) {
    mix(held, std::hash<std::vector<bool>>{}(c_.gradients.used(flat)));
  }
  std::vector<std::string> all =
      c_.agreement.meet(fmt::format("the norm (zero_grad history {:08x})", held & ~0U), mine);
  if (c_.map.replicated.optimizer) all.resize(1);
  ShardSums sums;
  for (const std::string& totals : all) {
    totals.copy(reinterpret_cast<char*>(sums.emplace_back(flats).data()), flats * sizeof(double));
  }
  return sums;
}

/// The squared norm of each flat's mean gradient.
std::vector<double> Steps::squared_norms(const ShardSums& sums) const {
  std::vector<double> squares(c_.layout.flats().size());
  for (std::size_t flat = 0; flat < squares.size(); ++flat) {
    if (!c_.gradients.any_used(flat)) continue;
    for (const std::vector<double>& shard : sums) squares[flat] += shard[flat];
    squares[flat] *= c_.gradients.scale(flat) * c_.gradients.scale(flat);
  }
  return squares;
}

double Steps::clip(double max_norm, Stream stream) {
  require_ready("Clipping");
  if (!(max_norm >= 0)) {
    throw ConfigError(fmt::format("max_norm is {}. It must be 0 or more.", max_norm));
  }
  const double norm =
      norm_of(squared_norms(shard_sums(fmt::format("clip_grad_norm({})", max_norm), stream)));
  if (std::isfinite(norm)) c_.gradients.multiply(std::min(1.0, max_norm / (norm + 1e-6)));
  return norm;
}

void Steps::record(std::size_t flat, const Recipe& recipe) {
  if (c_.updates.record(flat, recipe.settings, c_.gradients.used(flat), c_.gradients.scale(flat))) {
    c_.weights.invalidate(flat);
  }
}

void Steps::conclude(const Recipe& recipe) {
  clear(recipe.tensors, Reset::Drop);
  submitted_ = false;
  unsaved_ = true;
  c_.order.stepped();
  c_.prefetch([](std::size_t) { return true; });
}

StepResult Steps::step(std::span<const Group> groups, Stream stream) {
  require_ready("step");
  require_no_leases("step");
  const Recipe recipe = read_groups(groups);
  const double norm =
      norm_of(squared_norms(shard_sums(label_of("step", recipe.fingerprint), stream)));
  const bool skipped = !std::isfinite(norm);
  for (std::size_t flat = 0; !skipped && flat < c_.layout.flats().size(); ++flat) {
    if (c_.gradients.any_used(flat)) record(flat, recipe);
  }
  conclude(recipe);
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
  Recipe recipe = read_groups(groups);
  c_.agreement.meet(label_of("a step inside backward", recipe.fingerprint));
  running_ = std::move(recipe);
}

bool Steps::consumes(std::size_t flat, const std::vector<bool>& used) const {
  if (!running_) return false;
  for (std::size_t member = 0; member < used.size(); ++member) {
    if (used[member] && !running_->settings[flat][member]) return false;
  }
  return true;
}

void Steps::update_in_backward(std::size_t unit, const std::map<std::size_t, Array>& in_slot) {
  std::vector<std::pair<std::size_t, UpdateRoute>> routes;
  // All routes first: updating one flat gives up the slot that holds the others.
  for (const std::size_t flat : c_.layout.trainable_flats_of(unit)) {
    if (!c_.gradients.any_used(flat)) continue;
    UpdateRoute route{.weight_from = c_.weights.copy_of_shard(flat), .only_if_finite = true};
    if (const auto found = in_slot.find(flat); found != in_slot.end())
      route.gradient = found->second;
    routes.emplace_back(flat, route);
  }
  for (const auto& [flat, route] : routes) {
    record(flat, running_.value());
    c_.updates.run(flat, route);
  }
  updated_[unit] = true;
  ++updates_in_backward_;
}

/// Each shard has taken or skipped its update by its own sum. A tensor has one step count, which
/// cannot be right if its shards differ.
void Steps::correct_counts(std::size_t flat, const ShardSums& sums) {
  const Flat& tensors = c_.layout.flat(flat);
  const std::uint64_t size = tensors.elements / sums.size();
  for (const std::size_t member : c_.updates.last_counted(flat)) {
    bool taken = false;
    bool skipped = false;
    for (std::size_t shard = 0; shard < sums.size(); ++shard) {
      if (tensors.members[member].extent.overlap({shard * size, size}).count == 0) continue;
      (std::isfinite(sums[shard][flat]) ? taken : skipped) = true;
    }
    if (!taken) c_.updates.uncount({flat, member});
    torn_ = torn_ || (taken && skipped);
  }
}

StepResult Steps::finish(Stream stream) {
  if (!running_) throw UsageError("finish_step needs a begin_step before it.");
  require_no_leases("finish_step");
  const ShardSums sums = shard_sums("the end of a step inside backward", stream);
  const std::vector<double> squares = squared_norms(sums);
  const Recipe recipe = std::exchange(running_, std::nullopt).value();
  std::vector<std::size_t> spoiled;
  for (std::size_t flat = 0; flat < squares.size(); ++flat) {
    const std::size_t unit = c_.layout.flat(flat).unit;
    if (!std::isfinite(squares[flat])) {
      spoiled.push_back(unit);
      if (updated_[unit]) correct_counts(flat, sums);
    } else if (!updated_[unit] && c_.gradients.any_used(flat)) {
      record(flat, recipe);
    }
  }
  updated_.assign(updated_.size(), false);
  conclude(recipe);
  if (torn_) clear(trainable_tensors(c_.layout.model()), Reset::Drop);
  if (!spoiled.empty()) {
    ++skipped_;
    throw NonFiniteError(fmt::format(
        "The step was partial: the gradients of '{}'{} were not finite. Those shards kept their "
        "state, and the rest were updated.{} A plain step() skips such a step as a whole.",
        c_.layout.unit(spoiled.back()).name, spoiled.size() > 1 ? " and of units before it" : "",
        torn_ ? " Parts of one tensor now differ by a step, so load a checkpoint to train on."
              : ""));
  }
  ++steps_;
  skipped_in_a_row_ = 0;
  return {norm_of(squares), false};
}

void Steps::abandon() {
  if (!running_) return;
  running_.reset();
  torn_ = any_of(updated_);
  updated_.assign(updated_.size(), false);
  if (torn_) clear(trainable_tensors(c_.layout.model()), Reset::Drop);
}

void Steps::restart() {
  clear(trainable_tensors(c_.layout.model()), Reset::Drop);
  torn_ = submitted_ = unsaved_ = false;
  drops_ = skipped_in_a_row_ = 0;
}

void Steps::clear(std::span<const TensorId> tensors, Reset reset) {
  std::map<std::size_t, std::vector<bool>> members;
  for (const TensorId id : tensors) {
    const auto [flat, member] = c_.layout.position(id);
    if (!c_.gradients.used(flat)[member]) continue;
    members.try_emplace(flat, c_.gradients.used(flat).size()).first->second[member] = true;
  }
  for (const auto& [flat, flags] : members) c_.gradients.clear(flat, flags, reset == Reset::Drop);
  drops_ += members.empty() ? 0 : 1;
}

void Steps::zero_grad(std::span<const TensorId> tensors, Reset reset) {
  if (running_) throw UsageError("zero_grad cannot be used in a step that runs inside backward.");
  clear(tensors, reset);
}

void Steps::note_submission() {
  if (!std::exchange(submitted_, true) && !running_) c_.updates.read_ahead();
}

void Steps::report(Stats& stats) const {
  stats.steps = steps_;
  stats.skipped_steps = skipped_;
  stats.updates_in_backward = updates_in_backward_;
}

}  // namespace overspill::detail
