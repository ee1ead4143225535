#include "src/checkpoint/counterparts.h"

#include <fmt/format.h>

#include <set>

namespace overspill::detail {
namespace {

const char* type_of(const TensorSpec& spec) {
  return spec.dtype == DType::Bytes ? spec.element_type.c_str() : name_of(spec.dtype);
}

const SavedTensor& saved_like(const TensorSpec& spec, const StoredState& stored) {
  const SavedTensor& saved = stored.tensor(spec.name);
  if (saved.spec.shape != spec.shape || std::string_view(type_of(saved.spec)) != type_of(spec) ||
      saved.spec.dtype != spec.dtype) {
    throw CheckpointError(fmt::format(
        "'{}' holds '{}' as {} [{}], and the model has {} [{}]. Build the model as it was saved.",
        stored.directory().string(), spec.name, type_of(saved.spec),
        fmt::join(saved.spec.shape, ", "), type_of(spec), fmt::join(spec.shape, ", ")));
  }
  return saved;
}

}  // namespace

bool Counterpart::has_moments() const {
  return std::ranges::any_of(runs(), &SavedRun::has_moments);
}

std::uint64_t Counterpart::step() const {
  return std::ranges::max(runs(), {}, &SavedRun::step).step;
}

bool Counterpart::has_several_steps() const {
  return std::ranges::min(runs(), {}, &SavedRun::step).step != step();
}

bool Counterpart::shares_blocks() const {
  return std::ranges::all_of(runs(), [&](const SavedRun& run) {
    return run.extent.first % kernels::kMomentBlock == extent.first % kernels::kMomentBlock;
  });
}

std::vector<std::vector<Counterpart>> counterparts(const Layout& layout,
                                                   const StoredState& stored) {
  std::vector<std::vector<Counterpart>> found;
  for (const Flat& flat : layout.flats()) found.emplace_back(flat.members.size());
  std::set<const SavedTensor*> matched;
  for (const auto& [spec, parts] : whole_tensors(layout.model())) {
    const SavedTensor& saved = saved_like(spec, stored);
    matched.insert(&saved);
    for (const TensorId id : parts) {
      const auto [flat, member] = layout.position(id);
      found[flat][member] = {&saved,
                             {layout.tensor(id).stored_offset(), layout.tensor(id).elements()}};
    }
  }
  for (const SavedTensor& saved : stored.manifest().tensors) {
    if (matched.contains(&saved) || matched.contains(stored.stack_of(saved))) continue;
    throw CheckpointError(
        fmt::format("'{}' holds '{}', which the model lacks. Build the model as it was saved.",
                    stored.directory().string(), saved.spec.name));
  }
  return found;
}

}  // namespace overspill::detail
