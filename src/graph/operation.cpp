#include "src/graph/operation.h"

namespace overspill::detail {
namespace {

Lane arithmetic_on(Tier tier) {
  return tier == Tier::Device ? Lane::Compute : Lane::Host;
}

Lane lane_of_move(const Move& move) {
  if (move.from.tier == Tier::Nvme || move.to.tier == Tier::Nvme) return Lane::Disk;
  if (move.from.tier == move.to.tier) return arithmetic_on(move.to.tier);
  return move.to.tier == Tier::Device ? Lane::Up : Lane::Down;
}

}  // namespace

Lane lane_of(const Operation& operation) {
  return std::visit(Overloaded{
                        [](const Move& op) { return lane_of_move(op); },
                        [](const Discard&) { return Lane::Up; },
                        [](const Accumulate& op) { return arithmetic_on(op.sum.tier()); },
                        [](const SumSquares& op) { return arithmetic_on(op.values.tier()); },
                        [](const Total&) { return Lane::Host; },
                        [](const Update& op) { return arithmetic_on(op.planes.gradient.tier()); },
                        [](const Collective&) { return Lane::Collectives; },
                        [](const Visit&) { return Lane::Trainer; },
                    },
                    operation);
}

Urgency urgency_of(const Operation& operation) {
  if (const auto* move = std::get_if<Move>(&operation)) return move->urgency;
  if (const auto* update = std::get_if<Update>(&operation)) return update->urgency;
  return std::holds_alternative<Discard>(operation) ? Urgency::Fetch : Urgency::Normal;
}

std::vector<Access> accesses_of(const Operation& operation) {
  std::vector<Access> accesses;
  accesses.reserve(kPlanes.size() + 1);
  const auto touch = [&](std::initializer_list<Region> reads,
                         std::initializer_list<Region> writes) {
    for (const Region& region : reads) accesses.push_back({region, false});
    for (const Region& region : writes) accesses.push_back({region, true});
  };
  std::visit(Overloaded{
                 [&](const Move& op) { touch({op.from}, {op.to}); },
                 [&](const Discard& op) { touch({}, {op.slot}); },
                 [&](const Accumulate& op) { touch({op.addend.region}, {op.sum.region}); },
                 [&](const SumSquares& op) { touch({op.values.region}, {op.sums}); },
                 [&](const Total& op) { touch({op.sums}, {op.total}); },
                 [&](const Update& op) {
                   touch({op.gate}, {});
                   for (const PlaneSpec& spec : kPlanes) {
                     accesses.push_back({op.planes[spec.plane].region, spec.written_by(op.pass)});
                   }
                 },
                 [&](const Collective& op) { touch({op.part}, {op.whole.region}); },
                 [&](const Visit& op) {
                   for (const Region& region : op.reads) touch({region}, {});
                   for (const Region& region : op.writes) touch({}, {region});
                 },
             },
             operation);
  std::erase_if(accesses, [](const Access& access) { return access.region.empty(); });
  return accesses;
}

std::uint64_t bytes_of(const Operation& operation) {
  if (const auto* move = std::get_if<Move>(&operation)) return move->from.bytes;
  if (const auto* collective = std::get_if<Collective>(&operation)) {
    return collective->whole.region.bytes *
           (collective->kind == Collective::Kind::AllReduce ? 2 : 1);
  }
  if (std::holds_alternative<Discard>(operation)) return 0;
  std::uint64_t bytes = 0;
  for (const Access& access : accesses_of(operation)) {
    bytes += access.region.bytes * (access.writes ? 2 : 1);
  }
  return bytes;
}

}  // namespace overspill::detail
