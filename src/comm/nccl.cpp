#include "src/comm/nccl.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "overspill/error.h"
#include "src/comm/nccl_abi.h"

namespace overspill::detail {
namespace {

constexpr std::size_t kWarmUpElements = std::size_t{1} << 18;

class Library {
 public:
  static const Library& get() {
    static const Library kLibrary;
    return kLibrary;
  }

 private:
  static void* open() {
    void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      throw ConfigError(fmt::format(
          "Several GPUs need NCCL, which cannot be loaded ({}). Import torch first, or put "
          "libnccl.so.2 on LD_LIBRARY_PATH.",
          dlerror()));
    }
    return handle;
  }

  void* symbol(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) {
      throw ConfigError(fmt::format("This NCCL has no {}. Install 2.14 or newer.", name));
    }
    return address;
  }

  void* handle_ = open();

 public:
// NOLINTBEGIN(bugprone-macro-parentheses)
#define OVERSPILL_NCCL(name) nccl::name* name = reinterpret_cast<nccl::name*>(symbol("nccl" #name))
  // NOLINTEND(bugprone-macro-parentheses)
  OVERSPILL_NCCL(GetVersion);
  OVERSPILL_NCCL(GetUniqueId);
  OVERSPILL_NCCL(GetErrorString);
  OVERSPILL_NCCL(CommInitRankConfig);
  OVERSPILL_NCCL(CommGetAsyncError);
  OVERSPILL_NCCL(CommFinalize);
  OVERSPILL_NCCL(CommDestroy);
  OVERSPILL_NCCL(CommAbort);
  OVERSPILL_NCCL(AllGather);
  OVERSPILL_NCCL(ReduceScatter);
  OVERSPILL_NCCL(AllReduce);
#undef OVERSPILL_NCCL
};

nccl::DataType type_of(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return nccl::DataType::Float32;
    case DType::BFloat16:
      return nccl::DataType::BFloat16;
    case DType::Bytes:
      return nccl::DataType::Uint8;
  }
  return nccl::DataType{-1};  // NCCL refuses it.
}

/// Two communicators that are in flight on one GPU can deadlock. So all those of a GPU issue one at
/// a time, and each collective waits for the one before it.
struct GpuOrder {
  static std::shared_ptr<GpuOrder> of(const std::string& gpu) {
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<GpuOrder>> orders;
    const std::lock_guard lock(mutex);
    std::shared_ptr<GpuOrder> order = orders[gpu].lock();
    if (!order) orders[gpu] = order = std::make_shared<GpuOrder>();
    return order;
  }

  std::mutex issuing;
  offload::EventPtr last;
};

/// The communicator is non-blocking, since only such a one can be aborted safely.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Control& control, offload::Device& device, std::chrono::milliseconds timeout,
                   std::stop_token give_up)
      : device_(device),
        give_up_(std::move(give_up)),
        order_(GpuOrder::of(device.info().identity)),
        timeout_(start_up_timeout(timeout)),
        rank_(static_cast<std::size_t>(control.rank())),
        size_(static_cast<std::size_t>(control.size())) {
    int version = 0;
    require(nccl_.GetVersion(&version), "asking for its version");
    if (version < nccl::kVersion) {
      throw ConfigError(fmt::format("NCCL is version {}. Install 2.14 or newer.", version));
    }
    nccl::UniqueId id{};
    if (control.rank() == 0) require(nccl_.GetUniqueId(&id), "making an id");
    control.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);
    // Allocate before any rank can have connected. Where ranks are threads of one process, a later
    // allocation could wait for a peer's collective, which waits for this rank.
    const std::span<std::byte> memory = device_.allocate(size_ * kWarmUpElements * sizeof(float));
    try {
      call({}, "connecting", [&](void*) {
        nccl::Config config;
        return nccl_.CommInitRankConfig(&comm_, control.size(), id, control.rank(), &config);
      });
      warm_up(memory);
    } catch (...) {
      abort();
      device_.deallocate(memory);
      throw;
    }
    device_.deallocate(memory);
    timeout_ = timeout;
  }

  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { abort(); }

  void all_gather(const void* part, void* whole, std::size_t count, DType dtype,
                  Stream stream) override {
    issue(stream, "all-gather", [&](void* on) {
      return nccl_.AllGather(part, whole, count, type_of(dtype), live(), on);
    });
  }

  double measure_bandwidth(std::span<std::byte> memory) override {
    constexpr int kGathers = 2;
    const std::size_t part = memory.size() / size_ / sizeof(float) * sizeof(float);
    const offload::OwnedStream stream(device_);
    std::chrono::duration<double> shortest = std::chrono::hours(1);
    // The first round also waits for the slowest rank to arrive.
    for (int round = 0; round < 3; ++round) {
      const auto start = std::chrono::steady_clock::now();
      try {
        for (int i = 0; i < kGathers; ++i) {
          all_gather(&memory[rank_ * part], memory.data(), part / sizeof(float), DType::Float32,
                     stream.get());
        }
        await(device_.record(stream.get()));
      } catch (...) {
        abort();  // Before the stream waits for its work.
        throw;
      }
      shortest = std::min<decltype(shortest)>(shortest, std::chrono::steady_clock::now() - start);
    }
    return static_cast<double>(kGathers * part * (size_ - 1)) / shortest.count();
  }

  void reduce_scatter(void* whole, std::size_t count, DType dtype, Stream stream) override {
    void* mine = static_cast<std::byte*>(whole) + rank_ * count * size_of(dtype);
    issue(stream, "reduce-scatter", [&](void* on) {
      return nccl_.ReduceScatter(whole, mine, count, type_of(dtype), nccl::Reduction::Sum, live(),
                                 on);
    });
  }

  void all_reduce(void* whole, std::size_t count, DType dtype, Stream stream) override {
    issue(stream, "all-reduce", [&](void* on) {
      return nccl_.AllReduce(whole, whole, count * size_, type_of(dtype), nccl::Reduction::Sum,
                             live(), on);
    });
  }

  void check() override {
    const nccl::Result state = locked([&] { return poll(); });
    if (state != nccl::Result::InProgress) require(state, "a collective");
  }

  void abort() noexcept override {
    aborted_ = true;
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    const auto end = [&](void*) { nccl_.CommAbort(std::exchange(comm_, nullptr)); };
    try {
      device_.launch({}, "abort", end);
    } catch (const DeviceError&) {
      end(nullptr);  // The GPU cannot be selected, and the other ranks still need the abort.
    }
  }

  void finish() override {
    call({}, "closing", [&](void*) { return nccl_.CommFinalize(live()); });
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    device_.launch({}, "closing", [&](void*) { nccl_.CommDestroy(std::exchange(comm_, nullptr)); });
  }

 private:
  using Body = std::function<nccl::Result(void* stream)>;

  /// Makes a call under the lock, but lets an abort go first. A thread that polls in a loop could
  /// otherwise keep the abort from ever getting the lock.
  nccl::Result locked(const std::function<nccl::Result()>& body) {
    if (aborted_ || give_up_.stop_requested()) throw CollectiveError("NCCL has been shut down.");
    const std::lock_guard lock(mutex_);
    return body();
  }

  nccl::Comm* live() const {
    if (comm_ == nullptr) throw CollectiveError("NCCL has been shut down.");
    return comm_;
  }

  void require(nccl::Result result, const char* doing) const {
    if (result == nccl::Result::Success) return;
    throw CollectiveError(fmt::format(
        "NCCL failed in {}: {}. Another rank may have died; NCCL_DEBUG=WARN says more. In a "
        "container, enlarge /dev/shm and lift the limit on locked memory.",
        doing, nccl_.GetErrorString(result)));
  }

  nccl::Result poll() const {
    nccl::Result state = nccl::Result::Success;
    const nccl::Result result = nccl_.CommGetAsyncError(live(), &state);
    return result == nccl::Result::Success ? state : result;
  }

  /// A call that is in progress may not be on its stream yet, so no event may follow it.
  void call(Stream stream, const char* label, const Body& body) {
    device_.launch(stream, label, [&](void* native) {
      const auto deadline = std::chrono::steady_clock::now() + timeout_;
      nccl::Result result = locked([&] { return body(native); });
      if (result == nccl::Result::Success) result = nccl::Result::InProgress;
      while (result == nccl::Result::InProgress) {
        require_time_left(deadline, label);
        result = locked([&] { return poll(); });
        if (result == nccl::Result::InProgress) std::this_thread::yield();
      }
      require(result, label);
    });
  }

  void issue(Stream stream, const char* label, const Body& collective) {
    const std::lock_guard lock(order_->issuing);
    if (order_->last) device_.wait(stream, order_->last);
    call(stream, label, collective);
    order_->last = device_.record(stream);
  }

  /// Peers connect, and take device memory, at the first use of each collective. Large messages
  /// take other algorithms than small ones.
  void warm_up(std::span<std::byte> memory) {
    const offload::OwnedStream stream(device_);
    try {
      for (const std::size_t count : {std::size_t{2048}, kWarmUpElements}) {
        all_gather(&memory[rank_ * count * sizeof(float)], memory.data(), count, DType::Float32,
                   stream.get());
        reduce_scatter(memory.data(), count, DType::Float32, stream.get());
        all_reduce(memory.data(), count, DType::Float32, stream.get());
      }
      await(device_.record(stream.get()));
    } catch (...) {
      abort();  // Before the stream waits for its work.
      throw;
    }
  }

  void await(const offload::EventPtr& event) {
    auto done = std::async(std::launch::async, [&] { event->synchronize(); });
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    try {
      while (done.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout) {
        require_time_left(deadline, "its first collectives");
        check();
      }
    } catch (...) {
      abort();  // Before `done` waits for the event.
      throw;
    }
    done.get();
    check();
  }

  static void require_time_left(std::chrono::steady_clock::time_point deadline, const char* doing) {
    if (std::chrono::steady_clock::now() <= deadline) return;
    throw CollectiveError(
        fmt::format("NCCL timed out in {}. Another rank has stopped or died.", doing));
  }

  const Library& nccl_ = Library::get();
  offload::Device& device_;
  std::stop_token give_up_;
  std::shared_ptr<GpuOrder> order_;
  std::chrono::milliseconds timeout_;
  std::size_t rank_;
  std::size_t size_;
  std::atomic<bool> aborted_ = false;

  std::mutex mutex_;  // NCCL allows one thread at a time in a communicator.
  nccl::Comm* comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Control& control, offload::Device& device,
                                                     std::chrono::milliseconds timeout,
                                                     const std::stop_token& give_up) {
  return std::make_unique<NcclCommunicator>(control, device, timeout, give_up);
}

}  // namespace overspill::detail
