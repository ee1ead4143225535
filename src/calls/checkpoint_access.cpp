#include "src/calls/checkpoint_access.h"

namespace overspill::detail {

std::vector<std::string> CheckpointAccess::meet(const char* label, const std::string& payload) {
  s_.runtime.check();
  return s_.agreement.meet(label, payload);
}

void CheckpointAccess::prepare_to_save() {
  if (!state_.has_weights()) throw UsageError("The engine has no weights to save.");
  passes_.require_no_open_gradients();
  passes_.require_no_held_sum();
  steps_.require_ready("save");
  steps_.require_no_leases("save");
  for (std::size_t flat = 0; flat < s_.layout.flats().size(); ++flat) {
    if (!s_.gradients->any_used(flat)) continue;
    throw UsageError(
        "The engine holds gradients that no step has used, and a checkpoint would lose them. Save "
        "after step(), or drop them with zero_grad().");
  }
  finish_updates();
}

void CheckpointAccess::finish_updates() {
  steps_.settle_counts();
  s_.updates.run_all();
}

void CheckpointAccess::scan(std::span<const Scan> parts) {
  std::vector<StateAccess::Scan> in_shards;
  for (const Scan& whole : parts) {
    const std::uint64_t start = shard(whole.at.flat).first;
    in_shards.push_back(state_.with_edits(whole.at.flat, whole.at.plane.plane,
                                          {whole.part.first - start, whole.part.count},
                                          [start, &whole](const Extent& tile, auto bytes) {
                                            whole.use({start + tile.first, tile.count}, bytes);
                                          }));
  }
  state_.scan(in_shards);
}

void CheckpointAccess::require_loadable() const {
  passes_.require_no_open_gradients();
  passes_.require_no_held_sum();
  steps_.require_no_leases("load");
  if (steps_.in_backward()) throw UsageError("Finish or abandon the step before load.");
}

void CheckpointAccess::begin_load() {
  state_.set_has_weights(false);
  steps_.restart();
}

void CheckpointAccess::restore(std::size_t flat, std::vector<std::uint64_t> steps,
                               bool has_moments) {
  s_.updates.restore(flat, std::move(steps), has_moments);
  s_.weights.invalidate(flat);
}

void CheckpointAccess::overwrite(const FlatPlane& at, const TileUse& fill) {
  const Cells& cell = s_.map.cells[at.flat];
  state_.overwrite(cell.shard_of(at.plane.plane),
                   [&](const Extent& tile, std::span<std::byte> out) {
                     fill({cell.shard.first + tile.first, tile.count}, out);
                   });
}

}  // namespace overspill::detail
