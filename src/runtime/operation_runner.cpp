#include "src/runtime/operation_runner.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace overspill::detail {

void OperationRunner::perform(const Operation& operation, Stream stream) {
  std::visit([&](const auto& op) { this->run(op, stream); }, operation);
}

void OperationRunner::compute(Tier tier, Stream stream, const char* label,
                              std::function<void(kernels::Kernels&, void*)> work) {
  if (tier == Tier::Host) return work(hardware_.host_kernels, nullptr);
  hardware_.device.launch(
      stream, label, [work = std::move(work), &table = hardware_.device_kernels](void* native) {
        work(table, native);
      });
}

void OperationRunner::pack(std::vector<kernels::Accumulation> pieces, Stream stream) {
  if (pieces.empty()) return;
  compute(Tier::Device, stream, "pack", [pieces = std::move(pieces)](auto& table, void* native) {
    table.accumulate(pieces, native);
  });
}

void OperationRunner::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (hardware_.device.is_immediate(stream)) {
    std::memcpy(to, from, bytes);
  } else {
    hardware_.device.copy(stream, offload::CopyKind::WithinDevice, to, from, bytes);
  }
}

void OperationRunner::run(const Move& op, Stream stream) {
  if (op.from.tier == Tier::Host && op.to.tier == Tier::Host) {
    std::memcpy(address(op.to), address(op.from), op.from.bytes);
  } else {
    hardware_.tiers.copy(op.from, op.to, stream);
  }
}

void OperationRunner::run(const Discard& op, Stream stream) {
  hardware_.device.discard(stream, hardware_.tiers.memory(op.slot));
}

void OperationRunner::run(const Accumulate& op, Stream stream) {
  const kernels::Accumulation piece{address(op.sum.region), address(op.addend.region),
                                    op.sum.size(),          op.keep,
                                    op.sum.dtype(),         op.addend.dtype()};
  compute(op.sum.tier(), stream, "accumulate", [piece](auto& table, void* native) {
    table.accumulate({&piece, 1}, native);
  });
}

void OperationRunner::run(const SumSquares& op, Stream stream) {
  compute(op.values.tier(), stream, "norm",
          [values = address(op.values.region), dtype = op.values.dtype(), count = op.values.size(),
           sums = address<double>(op.sums)](auto& table, void* native) {
            table.sum_squares(values, dtype, count, sums, native);
          });
}

void OperationRunner::run(const Total& op, Stream) {
  const double* sums = address<double>(op.sums);
  *address<double>(op.total) = std::accumulate(sums, sums + op.sums.bytes / sizeof(double), 0.0);
}

void OperationRunner::run(const Update& op, Stream stream) {
  if (!op.gate.empty() && !std::isfinite(*address<double>(op.gate))) return;
  const PlaneArrays& planes = op.planes;
  const kernels::AdamArrays arrays{address(planes.weight.region),
                                   address<std::int16_t>(planes.remainder.region),
                                   address(planes.exp_avg.region),
                                   address(planes.exp_avg_sq.region),
                                   address(planes.gradient.region),
                                   planes.weight.dtype(),
                                   planes.gradient.dtype(),
                                   op.pass,
                                   planes.moment_type(),
                                   address<std::uint16_t>(planes.moment_codes.region),
                                   address<kernels::BlockScale>(planes.moment_scales.region)};
  compute(planes.gradient.tier(), stream, "adamw",
          [arrays, segments = op.segments](auto& table, void* native) {
            table.adamw(arrays, segments, native);
          });
}

void OperationRunner::run(const Collective& op, Stream stream) {
  Communicator& communicator = *hardware_.communicator;
  const auto ranks = static_cast<std::uint64_t>(hardware_.ranks);
  const std::uint64_t count = op.whole.size() / ranks;
  const std::uint64_t one_way = op.whole.region.bytes / ranks * (ranks - 1);
  void* whole = address(op.whole.region);
  collective_bytes_ += one_way;
  switch (op.kind) {
    case Collective::Kind::AllGather:
      return communicator.all_gather(address(op.part), whole, count, op.whole.dtype(), stream);
    case Collective::Kind::ReduceScatter:
      return communicator.reduce_scatter(whole, count, op.whole.dtype(), stream);
    case Collective::Kind::AllReduce:
      collective_bytes_ += one_way;
      return communicator.all_reduce(whole, count, op.whole.dtype(), stream);
  }
}

void OperationRunner::run(const Visit& op, Stream stream) {
  if (op.adds) return;
  for (const Region& region : op.writes) {
    hardware_.device.discard(stream, hardware_.tiers.memory(region));
  }
}

}  // namespace overspill::detail
