#include "kernels/host/host_kernels.h"

#include <algorithm>
#include <cfenv>

#include "kernels/host/simd.h"
#include "kernels/host/workers.h"

namespace overspill::kernels {
namespace {

/// The most elements in one task: tens of microseconds.
constexpr std::size_t kLargestGrain = 32768;

/// Any library in the process may have set a thread to flush denormals, as PyTorch does on request.
/// See Note [The same bits everywhere].
class IeeeMode {
 public:
  IeeeMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

const std::byte* advance(const void* array, DType dtype, std::size_t elements) {
  return array == nullptr ? nullptr
                          : static_cast<const std::byte*>(array) + elements * size_of(dtype);
}

class HostKernels final : public Kernels {
 public:
  HostKernels(int threads, const std::vector<int>& cores) : workers_(threads, cores) {}

  void adamw(const AdamArrays& arrays, std::span<const AdamSegment> segments, void*) override {
    in_grains(segments, [&](const AdamSegment& segment, std::size_t first, std::size_t count) {
      simd::adamw(arrays, segment.part(first, count));
    });
  }

  void accumulate(std::span<const Accumulation> pieces, void*) override {
    in_grains(pieces, [](Accumulation piece, std::size_t first, std::size_t count) {
      piece.sum = static_cast<std::byte*>(piece.sum) + first * size_of(piece.sum_dtype);
      piece.addend = advance(piece.addend, piece.addend_dtype, first);
      piece.count = count;
      simd::accumulate(piece);
    });
  }

  void sum_squares(const void* values, DType dtype, std::size_t count, double* sums,
                   void*) override {
    workers_.run((count + kNormBlock - 1) / kNormBlock, [&](std::size_t block) {
      const IeeeMode mode;
      const std::size_t first = block * kNormBlock;
      sums[block] = simd::sum_squares(advance(values, dtype, first), dtype,
                                      std::min(kNormBlock, count - first));
    });
  }

 private:
  template <typename Item, typename Body>
  void in_grains(std::span<const Item> items, const Body& body) {
    std::size_t total = 0;
    for (const Item& item : items) total += item.count;
    const std::size_t grain = grain_for(total, workers_.threads());
    std::vector<std::pair<const Item*, std::size_t>> grains;
    for (const Item& item : items) {
      for (std::size_t first = 0; first < item.count; first += grain) {
        grains.emplace_back(&item, first);
      }
    }
    const auto task = [&](std::size_t i) {
      const IeeeMode mode;
      const auto [item, first] = grains[i];
      body(*item, first, std::min(grain, item->count - first));
    };
    if (total > kLargestGrain) return workers_.run(grains.size(), task);
    for (std::size_t i = 0; i < grains.size(); ++i) task(i);  // Waking a worker takes longer.
  }

  Workers workers_;
};

}  // namespace

std::size_t grain_for(std::size_t elements, std::size_t threads) {
  if (elements <= kLargestGrain) return kLargestGrain;
  const auto divide_up = [](std::size_t a, std::size_t b) { return (a + b - 1) / b; };
  const std::size_t grains = divide_up(elements, threads * kLargestGrain) * threads;
  // Whole blocks of moments are whole cache lines too, so no two threads write to one of either.
  return divide_up(elements, grains * kMomentBlock) * kMomentBlock;
}

std::unique_ptr<Kernels> make_host_kernels(int threads, const std::vector<int>& cores) {
  return std::make_unique<HostKernels>(threads, cores);
}

}  // namespace overspill::kernels
