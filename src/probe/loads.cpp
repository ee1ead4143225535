#include "src/probe/loads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <future>
#include <mutex>
#include <random>
#include <utility>

#include "kernels/element.h"
#include "kernels/host/host_kernels.h"
#include "offload/machine.h"
#include "overspill/error.h"

namespace overspill::detail {
namespace {

constexpr double kRate = 1e-3;
constexpr std::uint64_t kBlock = nvme::StripedStore::kStripeBytes;

unsigned depth_of(const Config& config) {
  return static_cast<unsigned>(nvme::StripedStore::kDepthPerDrive * config.nvme_dirs.size());
}

}  // namespace

AdamLoad::AdamLoad(std::size_t parameters, DType dtype, int threads, const std::vector<int>& cores,
                   int numa_node, MomentType moments)
    : parameters_(parameters),
      dtype_(dtype),
      pool_(bytes_in(planes_of({dtype, true, {}, moments}), parameters), numa_node, {}, {},
            {offload::memory_nodes(cores)}),
      table_(kernels::make_host_kernels(threads, cores)) {
  std::array<void*, kPlanes.size()> starts{};
  std::byte* next = pool_.memory().data();
  for (const TypedPlane& typed : planes_of({dtype, true, {}, moments})) {
    starts.at(static_cast<std::size_t>(typed.plane)) =
        std::exchange(next, next + typed.bytes_of(parameters));
  }
  const auto start_of = [&](Plane plane) { return starts.at(static_cast<std::size_t>(plane)); };
  void* const gradient = start_of(Plane::Gradient);
  arrays_ = {start_of(Plane::Weight),
             static_cast<std::int16_t*>(start_of(Plane::Remainder)),
             start_of(Plane::ExpAvg),
             start_of(Plane::ExpAvgSq),
             gradient,
             dtype,
             dtype,
             kernels::AdamPass::Whole,
             moments,
             static_cast<std::uint16_t*>(start_of(Plane::MomentCodes)),
             static_cast<kernels::BlockScale*>(start_of(Plane::MomentScales))};
  kernels::with_type(dtype, [&]<typename T>(T value) {
    kernels::narrow(0.25F, value);
    std::fill_n(static_cast<T*>(gradient), parameters, value);
  });
}

double AdamLoad::adam() {
  const kernels::AdamScalars scalars =
      kernels::adam_scalars({kRate, 0.9, 0.999, 1e-8, 0}, ++steps_, 1);
  const kernels::AdamSegment all{0, parameters_, scalars, rounding_seed({}, steps_, 0)};
  return static_cast<double>(parameters_) / seconds_of([&] {
           table_->adamw(arrays_, {&all, 1}, nullptr);
         });
}

double AdamLoad::stream() {
  // Multiplying the moments by one leaves them as they are.
  const kernels::Accumulation moments{arrays_.exp_avg, nullptr,       2 * parameters_, 1,
                                      DType::Float32,  DType::Float32};
  return 16.0 * static_cast<double>(parameters_) / seconds_of([&] {
           table_->accumulate({&moments, 1}, nullptr);
         });
}

void AdamLoad::verify() const {
  const double expected = -kRate * static_cast<double>(steps_);
  const double tolerance = arrays_.moments == MomentType::Float32 ? 1e-4 : 0.1;
  for (std::size_t i = 0; i < parameters_; ++i) {
    const float weight =
        arrays_.remainder == nullptr
            ? static_cast<float*>(arrays_.weight)[i]
            : kernels::join(static_cast<BFloat16*>(arrays_.weight)[i], arrays_.remainder[i]);
    if (!(std::abs(weight - expected) <= -tolerance * expected)) {
      throw Error("Adam gave a wrong weight on this machine. Check its memory.");
    }
  }
}

DiskLoad::DiskLoad(const Config& config, std::uint64_t bytes)
    : bytes_(bytes / kBlock * kBlock),
      pool_(depth_of(config) * kBlock),
      store_(config.nvme_dirs, bytes_,
             nvme::make_io_queue(config.io, depth_of(config), pool_.memory(), config.on_warning),
             config.on_warning) {
  // Fill it with data that does not compress, since some drives would compress it and seem faster.
  auto* words = reinterpret_cast<std::uint64_t*>(pool_.memory().data());
  std::generate_n(words, pool_.memory().size() / sizeof *words, std::mt19937_64());
  run(Mix::Write);
}

double DiskLoad::latency() {
  constexpr std::uint64_t kReads = 16;
  return seconds_of([&] {
           for (std::uint64_t i = 0; i < kReads; ++i) {
             const auto done = std::make_shared<std::promise<void>>();
             store_.transfer(nvme::Direction::Read, i * kBlock % bytes_,
                             pool_.memory().first(nvme::kAlignment),
                             [done](const std::exception_ptr& failure) {
                               failure ? done->set_exception(failure) : done->set_value();
                             });
             done->get_future().get();
           }
         }) /
         kReads;
}

double DiskLoad::run(Mix mix) {
  const std::size_t lanes = pool_.memory().size() / kBlock;
  std::atomic<std::uint64_t> next = 0;
  std::mutex mutex;
  std::condition_variable ended;
  std::size_t running = lanes;
  std::exception_ptr first_failure;

  std::function<void(std::span<std::byte>, const std::exception_ptr&)> go_on;
  go_on = [&](std::span<std::byte> buffer, const std::exception_ptr& failure) {
    const std::uint64_t offset = next.fetch_add(kBlock);
    if (failure || offset >= bytes_) {
      const std::lock_guard lock(mutex);
      if (failure) first_failure = failure;
      if (--running == 0) ended.notify_one();
      return;
    }
    const bool reads =
        mix == Mix::Read || (mix == Mix::Both && offset / kBlock / store_.drives() % 2 == 0);
    const std::uint64_t stamp = reads ? ~offset : offset;
    std::memcpy(buffer.data(), &stamp, sizeof stamp);
    store_.transfer(reads ? nvme::Direction::Read : nvme::Direction::Write, offset, buffer,
                    [&go_on, buffer, offset](std::exception_ptr outcome) {
                      if (!outcome && std::memcmp(buffer.data(), &offset, sizeof offset) != 0) {
                        outcome = std::make_exception_ptr(
                            IoError("A drive in nvme_dirs returned other data than it was given."));
                      }
                      go_on(buffer, outcome);
                    });
  };
  const double seconds = seconds_of([&] {
    for (std::size_t lane = 0; lane < lanes; ++lane)
      go_on(pool_.memory().subspan(lane * kBlock, kBlock), nullptr);
    std::unique_lock lock(mutex);
    ended.wait(lock, [&] { return running == 0; });
  });
  if (first_failure) std::rethrow_exception(first_failure);
  return static_cast<double>(bytes_) / seconds;
}

}  // namespace overspill::detail
