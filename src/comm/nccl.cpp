#include "src/comm/nccl.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <nccl.h>

#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

constexpr int kOldestVersion = NCCL_VERSION(2, 14, 0);  // The first with non-blocking calls.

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
#define OVERSPILL_NCCL(name) \
  decltype(&nccl##name) name = reinterpret_cast<decltype(&nccl##name)>(symbol("nccl" #name))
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

ncclDataType_t type_of(DType dtype) {
  return dtype == DType::Float32 ? ncclFloat32 : ncclBfloat16;
}

/// The communicator is non-blocking, since only such a one can be aborted safely.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Control& control, offload::Device& device, std::chrono::milliseconds timeout)
      : device_(device),
        timeout_(timeout),
        rank_(static_cast<std::size_t>(control.rank())),
        size_(static_cast<std::size_t>(control.size())) {
    int version = 0;
    require(nccl_.GetVersion(&version), "asking for its version");
    if (version < kOldestVersion) {
      throw ConfigError(fmt::format("NCCL is version {}. Install 2.14 or newer.", version));
    }
    ncclUniqueId id{};
    if (control.rank() == 0) require(nccl_.GetUniqueId(&id), "making an id");
    control.broadcast(std::as_writable_bytes(std::span(&id, 1)), 0);
    try {
      call({}, "connecting", [&](cudaStream_t) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        return nccl_.CommInitRankConfig(&comm_, control.size(), id, control.rank(), &config);
      });
      warm_up();
    } catch (...) {
      abort();
      throw;
    }
  }

  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { abort(); }

  void all_gather(const void* part, void* whole, std::size_t count, DType dtype,
                  Stream stream) override {
    call(stream, "all-gather", [&](cudaStream_t on) {
      return nccl_.AllGather(part, whole, count, type_of(dtype), live(), on);
    });
  }

  void reduce_scatter(void* whole, std::size_t count, DType dtype, Stream stream) override {
    void* mine = static_cast<std::byte*>(whole) + rank_ * count * size_of(dtype);
    call(stream, "reduce-scatter", [&](cudaStream_t on) {
      return nccl_.ReduceScatter(whole, mine, count, type_of(dtype), ncclSum, live(), on);
    });
  }

  void all_reduce(void* whole, std::size_t count, DType dtype, Stream stream) override {
    call(stream, "all-reduce", [&](cudaStream_t on) {
      return nccl_.AllReduce(whole, whole, count * size_, type_of(dtype), ncclSum, live(), on);
    });
  }

  void check() override {
    const std::lock_guard lock(mutex_);
    if (const ncclResult_t state = poll(); state != ncclInProgress) require(state, "a collective");
  }

  void abort() noexcept override {
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    device_.launch({}, "abort", [&](void*) { nccl_.CommAbort(std::exchange(comm_, nullptr)); });
  }

  void finish() override {
    call({}, "closing", [&](cudaStream_t) { return nccl_.CommFinalize(live()); });
    const std::lock_guard lock(mutex_);
    device_.launch({}, "closing", [&](void*) { nccl_.CommDestroy(std::exchange(comm_, nullptr)); });
  }

 private:
  ncclComm_t live() const {
    if (comm_ == nullptr) throw RankError("NCCL has been shut down.");
    return comm_;
  }

  void require(ncclResult_t result, const char* doing) const {
    if (result == ncclSuccess) return;
    throw RankError(fmt::format(
        "NCCL failed in {}: {}. Another rank may have died; NCCL_DEBUG=WARN says more. In a "
        "container, enlarge /dev/shm and lift the limit on locked memory.",
        doing, nccl_.GetErrorString(result)));
  }

  ncclResult_t poll() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = nccl_.CommGetAsyncError(live(), &state);
    return result == ncclSuccess ? state : result;
  }

  /// A call that is in progress may not be on its stream yet, so no event may follow it.
  void call(Stream stream, const char* label,
            const std::function<ncclResult_t(cudaStream_t)>& body) {
    const std::lock_guard lock(mutex_);
    device_.launch(stream, label, [&](void* native) {
      const auto deadline = std::chrono::steady_clock::now() + timeout_;
      ncclResult_t result = body(static_cast<cudaStream_t>(native));
      if (result == ncclSuccess) result = poll();
      while (result == ncclInProgress) {
        if (std::chrono::steady_clock::now() > deadline) {
          throw RankError(
              fmt::format("NCCL timed out in {}. Another rank has stopped or died.", label));
        }
        std::this_thread::yield();
        result = poll();
      }
      require(result, label);
    });
  }

  /// Peers connect, and take device memory, at the first use of each collective. Large messages
  /// take other algorithms than small ones.
  void warm_up() {
    constexpr std::size_t kElements = std::size_t{1} << 18;
    const std::span<std::byte> memory = device_.allocate(size_ * kElements * sizeof(float));
    const offload::OwnedStream stream(device_);
    try {
      for (const std::size_t count : {std::size_t{2048}, kElements}) {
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
    device_.deallocate(memory);
  }

  void await(const offload::EventPtr& event) {
    auto done = std::async(std::launch::async, [&] { event->synchronize(); });
    if (done.wait_for(timeout_) == std::future_status::timeout) abort();
    done.get();
    check();
  }

  const Library& nccl_ = Library::get();
  offload::Device& device_;
  std::chrono::milliseconds timeout_;
  std::size_t rank_;
  std::size_t size_;

  std::mutex mutex_;  // NCCL allows one thread at a time in a communicator.
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(Control& control, offload::Device& device,
                                                     std::chrono::milliseconds timeout) {
  return std::make_unique<NcclCommunicator>(control, device, timeout);
}

}  // namespace overspill::detail
