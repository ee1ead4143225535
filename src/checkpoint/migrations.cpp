// Opens the checkpoints of earlier releases. All that the engine does only for them is in this
// file. Users keep their checkpoints, so none of it may be removed.

#include <fmt/core.h>

#include "src/checkpoint/stored_state.h"

namespace overspill::detail {

void StoredState::add_current_names() {
  // Release 0.1.0 stored the name of torch.compile's wrapper, which models no longer have.
  constexpr std::string_view kWrapper = "_orig_mod.";
  constexpr std::string_view kFirstGroup = ".groups.0.";
  for (const SavedTensor& saved : manifest_.tensors) {
    const std::string& name = saved.spec.name;
    if (name.starts_with(kWrapper)) tensors_.try_emplace(name.substr(kWrapper.size()), &saved);
    const std::size_t at = name.rfind(kFirstGroup);
    if (at != std::string::npos && name.substr(0, at).ends_with("experts")) {
      join_groups(name.substr(0, at), name.substr(at + kFirstGroup.size()));
    }
  }
}

/// Release 0.2.0 saved each group of experts under a name of its own. This offers them as one
/// stack too, with a run for each. Their own names stay, since a user's model may have such names.
void StoredState::join_groups(const std::string& prefix, const std::string& suffix) {
  const std::string name = prefix + "." + suffix;
  if (tensors_.contains(name)) return;
  ModelSpec model(1);
  std::vector<const SavedTensor*> groups;
  for (std::uint64_t rows = 0;;) {
    const auto found = tensors_.find(fmt::format("{}.groups.{}.{}", prefix, groups.size(), suffix));
    if (found == tensors_.end()) break;
    TensorSpec& spec = model[0].tensors.emplace_back(groups.emplace_back(found->second)->spec);
    spec.rows = Rows{name, rows};
    rows += spec.shape.empty() ? 0 : spec.shape[0];
  }
  try {
    stacks_.push_back({whole_tensors(model).at(0).spec, {}});
  } catch (const ConfigError&) {
    return;  // They are no parts of one tensor.
  }
  SavedTensor& stack = stacks_.back();
  tensors_[name] = &stack;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::uint64_t offset = model[0].tensors[i].stored_offset();
    stack_of_[groups[i]] = &stack;
    for (const SavedRun& run : groups[i]->runs) {
      stack.runs.emplace_back(run).extent.first += offset;
    }
    for (const PlaneSpec& spec : kPlanes) {
      for (const auto& [first, range] : pieces_[{groups[i]->spec.name, spec.plane}]) {
        pieces_[{name, spec.plane}].emplace(offset + first, range);
      }
    }
  }
}

const SavedTensor* StoredState::stack_of(const SavedTensor& tensor) const {
  const auto found = stack_of_.find(&tensor);
  return found == stack_of_.end() ? nullptr : found->second;
}

}  // namespace overspill::detail
