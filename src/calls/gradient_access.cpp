#include "src/calls/gradient_access.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/element.h"
#include "src/state/field_reader.h"

namespace overspill::detail {
namespace {

[[noreturn]] void refuse_without_gradients() {
  throw UsageError(
      "There are no gradients to read. Read them after backward, and before step or zero_grad. A "
      "step inside backward keeps none.");
}

/// Scales as the update does. Returns the end of what it wrote.
std::byte* write_scaled(std::span<const std::byte> stored, DType from, float scale, DType to,
                        std::byte* out) {
  kernels::with_type(from, [&]<typename Stored>(Stored) {
    kernels::with_type(to, [&](auto element) {
      const auto* values = reinterpret_cast<const Stored*>(stored.data());
      for (const Stored value : std::span(values, stored.size() / sizeof(Stored))) {
        kernels::narrow(kernels::widen(value) * scale, element);
        std::memcpy(out, &element, sizeof element);
        out += sizeof element;
      }
    });
  });
  return out;
}

}  // namespace

GradientAccess::Census GradientAccess::meet(const std::string& label, Stream stream) {
  steps_.require_ready("Reading gradients");
  s_.schedule.set_caller(stream);
  s_.agreement.meet(label);  // While it waits here, a rank may be handed more gradients.
  Census census;
  std::vector<bool> flags{steps_.accumulating()};
  for (std::size_t flat = 0; flat < s_.layout.flats().size(); ++flat) {
    const std::vector<bool>& used = census.used.emplace_back(s_.gradients->used(flat));
    flags.insert(flags.end(), used.begin(), used.end());
  }
  const std::string again =
      fmt::format("reading gradients (zero_grad history {:08x})", steps_.drop_history());
  flags = unite_flags(s_.agreement.meet(again, pack_flags(flags)), flags.size());
  auto next = flags.begin() + 1;
  for (std::vector<bool>& used : census.used) {
    std::copy_n(next, used.size(), used.begin());
    next += std::ssize(used);
    census.fresh = census.fresh || (flags.front() && any_of(used));
  }
  return census;
}

void GradientAccess::read(TensorId id, DType dtype, std::span<std::byte> out, std::uint64_t first,
                          Stream stream) {
  const Position at = s_.layout.position(id);
  const TensorSpec& spec = s_.layout.tensor(id);
  const Extent part = part_to_read(spec, dtype, out.size(), first);
  const Census census = meet(fmt::format("reading the gradient of '{}' ({} bytes of {} from {})",
                                         spec.name, out.size(), name_of(dtype), first),
                             stream);
  if (census.used[at.flat][at.member]) {
    const Extent wanted{s_.layout.flat(at.flat).members[at.member].extent.first + first,
                        part.count};
    s_.gradients->show(at.flat, [&](const Array& shard, double scale) {
      state_.read_shards(at.flat, wanted, out, [&](const Extent& mine, std::span<std::byte> place) {
        std::byte* next = place.data();
        const auto convert = [&](const Extent&, std::span<std::byte> stored) {
          next = write_scaled(stored, shard.dtype(), static_cast<float>(scale), dtype, next);
        };
        state_.scan({{shard, mine, convert}});
      });
    });
  } else {
    if (!census.fresh) refuse_without_gradients();
    std::ranges::fill(out, std::byte{0});
  }
  s_.runtime.fence(stream);
}

void GradientAccess::add_squares(std::size_t flat, const Array& shard, double scale,
                                 std::span<double> sums) {
  const Flat& tensors = s_.layout.flat(flat);
  const Cells& cell = s_.map.cells[flat];
  const Side side = cell.accumulate_on;
  for (const Extent& tile : s_.schedule.tiles(shard.size(), {shard.tier(), memory_of(side)})) {
    const Extent in_flat{cell.shard.first + tile.first, tile.count};
    const Workspace values = s_.schedule.bring(shard[tile], side, Staging::Gradient);
    for (const Member& member : tensors.members_in(in_flat)) {
      const Extent part = in_flat.overlap(member.extent);
      if (part.count == 0) continue;
      const Region blocks =
          s_.gradients->measure(flat, 0, (*values)[{part.first - in_flat.first, part.count}]);
      s_.on_host({blocks}, [&](std::span<std::byte> bytes) {
        const auto* squares = reinterpret_cast<const double*>(bytes.data());
        sums[&member - tensors.members.data()] +=
            scale * scale * std::accumulate(squares, squares + bytes.size() / sizeof(double), 0.0);
      });
    }
  }
}

std::vector<std::vector<double>> GradientAccess::norms(Stream stream) {
  const Census census = meet("grad_norms", stream);
  if (!census.fresh) refuse_without_gradients();
  std::string mine;
  for (std::size_t flat = 0; flat < census.used.size(); ++flat) {
    std::vector<double> sums(census.used[flat].size());
    if (any_of(census.used[flat])) {
      s_.gradients->show(
          flat, [&](const Array& shard, double scale) { add_squares(flat, shard, scale, sums); });
    }
    mine.append(reinterpret_cast<const char*>(sums.data()), sums.size() * sizeof(double));
  }
  s_.runtime.fence(stream);
  std::vector<std::string> shards = s_.agreement.meet("the sums of grad_norms", mine);
  shards.resize(s_.map.shards);

  std::vector<std::vector<double>> norms;
  for (const UnitSpec& unit : s_.layout.model()) norms.emplace_back(unit.tensors.size());
  std::size_t offset = 0;
  for (const Flat& flat : s_.layout.flats()) {
    for (const Member& member : flat.members) {
      double sum = 0;
      for (const std::string& theirs : shards) {
        double squares = 0;
        std::memcpy(&squares, &theirs.at(offset), sizeof squares);
        sum += squares;
      }
      norms[member.id.unit][member.id.index] = std::sqrt(sum);
      offset += sizeof(double);
    }
  }
  return norms;
}

double GradientAccess::norm(std::span<const TensorId> tensors, Stream stream) {
  steps_.require_ready("grad_norm");
  std::map<std::size_t, std::vector<int>> listed;
  std::size_t fingerprint = 0;
  for (const TensorId id : tensors) {
    const auto [flat, member] = s_.layout.position(id);
    ++listed.try_emplace(flat, s_.layout.flat(flat).members.size()).first->second[member];
    fingerprint += std::hash<std::string>{}(s_.layout.tensor(id).name);
  }
  const std::vector<double> squares =
      steps_.squares_by_flat(fmt::format("grad_norm (tensors {:08x})", fingerprint & ~0U), stream);
  double total = 0;
  double of_parts = 0;
  for (const auto& [flat, counts] : listed) {
    const std::vector<bool>& used = s_.gradients->used(flat);
    if (std::ranges::equal(counts, used, [](int count, bool is) { return !is || count == 1; })) {
      total += squares[flat];
      continue;
    }
    std::vector<double> sums(counts.size());
    add_squares(flat, s_.map.cells[flat].shard_of(Plane::Gradient), s_.gradients->scale(flat),
                sums);
    for (std::size_t member = 0; member < sums.size(); ++member) {
      if (counts[member] > 0) of_parts += counts[member] * sums[member];
    }
  }
  std::vector<std::string> shards = s_.agreement.meet(
      "the sums of grad_norm", {reinterpret_cast<const char*>(&of_parts), sizeof of_parts});
  shards.resize(s_.map.shards);
  for (const std::string& theirs : shards) {
    std::memcpy(&of_parts, theirs.data(), sizeof of_parts);
    total += of_parts;
  }
  return std::sqrt(total);
}

void GradientAccess::write(TensorId id, std::span<const float> values, Stream stream) {
  steps_.require_ready("write_gradient");
  const Position at = s_.layout.position(id);
  const TensorSpec& spec = s_.layout.tensor(id);
  if (!spec.trainable || values.size() != spec.elements()) {
    throw ConfigError(
        fmt::format("'{}' is frozen, or does not have {} elements.", spec.name, values.size()));
  }
  s_.schedule.set_caller(stream);
  s_.gradients->complete(fmt::format("writing the gradient of '{}'", spec.name));
  s_.runtime.fence(stream);
  if (s_.gradients->scale(at.flat) == 0) {
    throw UsageError("Gradients that were clipped to 0 cannot be edited. Edit them before that.");
  }
  std::vector<bool> members(s_.gradients->used(at.flat).size());
  members[at.member] = true;
  s_.gradients->add_zeros(at.flat, members);
  s_.updates.run_use_of_gradient(at.flat);
  const Cells& cell = s_.map.cells[at.flat];
  const Array shard = cell.shard_of(Plane::Gradient);
  const std::uint64_t start = s_.layout.flat(at.flat).members[at.member].extent.first;
  const auto inverse = static_cast<float>(1 / s_.gradients->scale(at.flat));
  state_.upload(shard, state_.own_part(at), [&](const Extent& tile, std::span<std::byte> out) {
    write_scaled(std::as_bytes(values.subspan(cell.shard.first + tile.first - start, tile.count)),
                 DType::Float32, inverse, shard.dtype(), out.data());
  });
  s_.gradients->note_edit(at.flat);
}

}  // namespace overspill::detail
