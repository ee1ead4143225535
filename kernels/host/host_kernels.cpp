#include "kernels/host/host_kernels.h"

#include <algorithm>
#include <cfenv>

#include "kernels/host/grains.h"
#include "kernels/host/simd.h"
#include "kernels/host/workers.h"

namespace overspill::kernels {
namespace {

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
    std::vector<std::size_t> counts(items.size());
    std::ranges::transform(items, counts.begin(), &Item::count);
    const Grains grains(std::move(counts), workers_.threads());
    const Grains::PartUse use = [&](std::size_t item, std::size_t first, std::size_t count) {
      body(items[item], first, count);
    };
    workers_.run(grains.size(), [&](std::size_t grain) {
      const IeeeMode mode;
      grains.for_each_part(grain, use);
    });
  }

  Workers workers_;
};

}  // namespace

std::unique_ptr<Kernels> make_host_kernels(int threads, const std::vector<int>& cores) {
  return std::make_unique<HostKernels>(threads, cores);
}

}  // namespace overspill::kernels
