#include <fmt/core.h>
#include <gloo/allgather.h>
#include <gloo/alltoall.h>

#include <atomic>
#include <cstring>
#include <mutex>

#include "kernels/host/simd.h"
#include "overspill/error.h"
#include "src/comm/gloo.h"
#include "src/comm/gloo_context.h"

namespace overspill::detail {
namespace {

/// The elements of each part that one round of a reduction moves.
constexpr std::size_t kRoundElements = std::size_t{1} << 18;

class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(Control& control, offload::Device& device, std::chrono::milliseconds timeout)
      : device_(device),
        rank_(static_cast<std::size_t>(control.rank())),
        size_(static_cast<std::size_t>(control.size())),
        context_(connect_gloo(control, timeout)) {}

  void all_gather(const void* part, void* whole, std::size_t count, DType dtype,
                  Stream stream) override {
    queue(stream, "all-gather", [=, this] {
      const std::size_t bytes = count * size_of(dtype);
      char* mine = static_cast<char*>(whole) + rank_ * bytes;
      if (part != mine) std::memcpy(mine, part, bytes);
      gather(static_cast<char*>(whole), bytes);
    });
  }

  void reduce_scatter(void* whole, std::size_t count, DType dtype, Stream stream) override {
    queue(stream, "reduce-scatter", [=, this] { reduce(static_cast<char*>(whole), count, dtype); });
  }

  void all_reduce(void* whole, std::size_t count, DType dtype, Stream stream) override {
    queue(stream, "all-reduce", [=, this] {
      reduce(static_cast<char*>(whole), count, dtype);
      gather(static_cast<char*>(whole), count * size_of(dtype));
    });
  }

  // A failure is thrown in the stream, and comes out of the device's events.
  void check() override {}

  // Closing the connections would not wake a collective that is running here, so that one hangs
  // up when it ends. It does end: each peer either takes part or hangs up too.
  void abort() noexcept override {
    aborted_ = true;
    if (const std::unique_lock lock(running_, std::try_to_lock); lock) context_.reset();
  }

  void finish() override {}

 private:
  void queue(Stream stream, const char* label, std::function<void()> collective) {
    device_.launch(stream, label, [this, label, collective = std::move(collective)](void*) {
      std::unique_lock lock(running_);
      try {
        if (!context_) throw Error("the job has already failed");
        collective();
      } catch (const std::exception& error) {
        context_.reset();
        throw CollectiveError(fmt::format("Another rank died, stopped or failed during {}: {}.",
                                          label, gloo_cause(error)));
      }
      lock.unlock();
      if (aborted_) abort();
    });
  }

  void gather(char* whole, std::size_t part_bytes) {
    gloo::AllgatherOptions options(context_);
    options.setOutput(whole, part_bytes * size_);
    gloo::allgather(options);
  }

  /// Gloo has no bf16 sum, so this is an all-to-all that sends as many bytes as a ring would. It
  /// sums in fp32 and in rank order, and rounds once, so the result is reproducible.
  void reduce(char* whole, std::size_t count, DType dtype) {
    const std::size_t width = size_of(dtype);
    for (std::size_t first = 0; first < count; first += kRoundElements) {
      const std::size_t elements = std::min(kRoundElements, count - first);
      const std::size_t bytes = elements * width;
      outgoing_.resize(bytes * size_);
      incoming_.resize(bytes * size_);
      sum_.resize(elements);
      for (std::size_t rank = 0; rank < size_; ++rank) {
        std::memcpy(&outgoing_[rank * bytes], whole + (rank * count + first) * width, bytes);
      }
      gloo::AlltoallOptions options(context_);
      options.setInput(outgoing_.data(), outgoing_.size());
      options.setOutput(incoming_.data(), incoming_.size());
      gloo::alltoall(options);
      if (dtype == DType::Bytes) {
        add_bytes(whole + rank_ * count + first, elements);
        continue;
      }
      for (std::size_t rank = 0; rank < size_; ++rank) {
        kernels::simd::accumulate({sum_.data(), &incoming_[rank * bytes], elements,
                                   rank == 0 ? 0.0F : 1.0F, DType::Float32, dtype});
      }
      kernels::simd::accumulate({whole + (rank_ * count + first) * width, sum_.data(), elements, 0,
                                 dtype, DType::Float32});
    }
  }

  void add_bytes(char* sum, std::size_t count) const {
    std::memcpy(sum, incoming_.data(), count);
    for (std::size_t rank = 1; rank < size_; ++rank) {
      const char* more = &incoming_[rank * count];
      std::transform(sum, sum + count, more, sum,
                     [](char a, char b) { return static_cast<char>(a + b); });
    }
  }

  offload::Device& device_;
  std::size_t rank_;
  std::size_t size_;
  std::atomic<bool> aborted_ = false;

  std::mutex running_;
  std::shared_ptr<gloo::Context> context_;
  std::vector<char> outgoing_;
  std::vector<char> incoming_;
  std::vector<float> sum_;
};

}  // namespace

std::unique_ptr<Communicator> make_gloo_communicator(Control& control, offload::Device& device,
                                                     std::chrono::milliseconds timeout) {
  return std::make_unique<GlooCommunicator>(control, device, timeout);
}

}  // namespace overspill::detail
