// NCCL for ranks that are threads of one process.

#include "tests/cpp/standin/nccl.h"

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/element.h"
#include "tests/cpp/standin/pretend_gpu.h"

namespace overspill::standin {
namespace {

enum class Kind : std::uint8_t { AllGather, ReduceScatter, AllReduce };

struct Call {
  Kind kind = Kind::AllGather;
  std::size_t count = 0;
  DType dtype = DType::Float32;
  const void* in = nullptr;
  void* out = nullptr;
};

struct Clique {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, int> rank_on_gpu;
  std::map<int, Call> arrived;
  std::uint64_t finished = 0;
};

template <typename T>
void carry_out(const std::map<int, Call>& calls) {
  const auto [kind, count, dtype, in, out] = calls.at(0);
  std::vector<T> result(kind == Kind::AllReduce ? count : count * calls.size());
  for (const auto& [rank, call] : calls) {
    require(call.kind == kind && call.count == count && call.dtype == dtype,
            "collectives differ between ranks");
    const T* values = static_cast<const T*>(call.in);
    if (kind == Kind::AllGather) {
      std::copy_n(values, count, &result[rank * count]);
      continue;
    }
    // As in a ring, each addition is rounded.
    for (std::size_t i = 0; i < result.size(); ++i) {
      if constexpr (std::is_same_v<T, std::byte>) {
        result[i] =
            static_cast<T>(std::to_integer<int>(result[i]) + std::to_integer<int>(values[i]));
      } else {
        kernels::narrow(kernels::widen(result[i]) + kernels::widen(values[i]), result[i]);
      }
    }
  }
  const bool scatter = kind == Kind::ReduceScatter;
  for (const auto& [rank, call] : calls) {
    std::copy_n(&result[scatter ? rank * count : 0], scatter ? count : result.size(),
                static_cast<T*>(call.out));
  }
}

}  // namespace
}  // namespace overspill::standin

struct overspill::nccl::Comm {
  std::shared_ptr<overspill::standin::Clique> clique;
  int rank;
  std::size_t size;
  int gpu;
  bool broken = false;
  std::shared_ptr<bool> aborted = std::make_shared<bool>();

  /// A non-blocking call reaches its stream only when it has been polled.
  std::function<void()> in_progress;
};

namespace overspill::standin {
namespace {

struct Issued {
  const Clique* clique = nullptr;
  std::shared_ptr<std::atomic<bool>> finished;
};

/// Notes a collective as the last of its GPU, and returns the one before it.
Issued exchange_last(int gpu, const Issued& issued) {
  static std::mutex mutex;
  static std::array<Issued, kGpus> last;
  const std::lock_guard lock(mutex);
  return std::exchange(last.at(gpu), issued);
}

/// An error breaks its communicator for good. `InProgress` stands for a call that is to hang.
nccl::Result trouble(const char* call, nccl::Comm* comm = nullptr) {
  const Mishap mishap = mishap_of(call, comm == nullptr ? current_gpu() : comm->gpu);
  const bool fails = mishap == Mishap::Fails || mishap == Mishap::Sticks;
  if (comm != nullptr && fails) comm->broken = true;
  if (fails || (comm != nullptr && comm->broken)) return nccl::Result::SystemError;
  return mishap == Mishap::Hangs ? nccl::Result::InProgress : nccl::Result::Success;
}

void take_part(const nccl::Comm& comm, const Call& call, bool runs) {
  Clique& clique = *comm.clique;
  std::unique_lock lock(clique.mutex);
  const auto killed = [&] { return *comm.aborted || is_spoiled(comm.gpu); };
  if (killed()) return;
  const std::uint64_t turn = clique.finished;
  if (runs) clique.arrived[comm.rank] = call;
  if (clique.arrived.size() == comm.size) {
    const auto run = [&]<typename T>(T) { carry_out<T>(clique.arrived); };
    call.dtype == DType::Bytes ? run(std::byte{}) : kernels::with_type(call.dtype, run);
    clique.arrived.clear();
    ++clique.finished;
    clique.changed.notify_all();
  }
  while (clique.finished == turn && !killed()) {
    clique.changed.wait_for(lock, std::chrono::milliseconds(20));
  }
  if (clique.finished == turn) clique.arrived.erase(comm.rank);
}

nccl::Result issue(const char* name, Kind kind, const void* in, void* out, std::size_t count,
                   nccl::DataType type, nccl::Comm* comm, void* stream) {
  require(comm->gpu == current_gpu(), "the communicator is not one of the current device");
  require(!comm->in_progress, "a call while the one before it is in progress");
  DType dtype = type == nccl::DataType::Float32 ? DType::Float32 : DType::BFloat16;
  if (type == nccl::DataType::Uint8) dtype = DType::Bytes;
  const std::size_t part = count * size_of(dtype);
  const std::size_t in_bytes = kind == Kind::ReduceScatter ? part * comm->size : part;
  const std::size_t out_bytes = kind == Kind::AllGather ? part * comm->size : part;
  const auto from = reinterpret_cast<std::uintptr_t>(in);
  const auto to = reinterpret_cast<std::uintptr_t>(out);
  const std::size_t own = kind == Kind::AllReduce ? 0 : comm->rank * part;
  const bool in_place = kind == Kind::AllGather ? from == to + own : to == from + own;
  require(in_place || from + in_bytes <= to || to + out_bytes <= from,
          "buffers overlap, and not in place");

  const Call call{kind, count, dtype, reach(in, in_bytes), reach(out, out_bytes)};
  const nccl::Result fate = trouble(name, comm);
  if (fate == nccl::Result::SystemError) return fate;
  comm->in_progress = [copy = *comm, call, stream, runs = fate == nccl::Result::Success] {
    const Issued mine{copy.clique.get(), std::make_shared<std::atomic<bool>>()};
    const Issued before = exchange_last(copy.gpu, mine);
    enqueue(static_cast<cudaStream_t>(stream), [=] {
      require(before.clique == mine.clique || !before.finished || *before.finished,
              "collectives of two communicators overlap on one GPU");
      take_part(copy, call, runs);
      *mine.finished = true;
    });
  };
  return nccl::Result::InProgress;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

nccl::Result ncclGetVersion(int* version) {
  *version = nccl::kVersion;
  return trouble(__func__);
}

const char* ncclGetErrorString(nccl::Result) {
  return "a pretended error";
}

nccl::Result ncclGetUniqueId(nccl::UniqueId* id) {
  static std::mutex mutex;
  static std::map<std::size_t, std::shared_ptr<Clique>> cliques;
  const std::lock_guard lock(mutex);
  const void* entry = &(cliques[cliques.size()] = std::make_shared<Clique>());
  std::memcpy(id->bytes.end() - sizeof entry, &entry, sizeof entry);
  return trouble(__func__);
}

nccl::Result ncclCommInitRankConfig(nccl::Comm** comm, int size, nccl::UniqueId id, int rank,
                                    nccl::Config* config) {
  require(config->blocking == 0, "a blocking communicator, which cannot be aborted safely");
  if (const nccl::Result fate = trouble(__func__); fate != nccl::Result::Success) return fate;
  const void* entry = nullptr;
  std::memcpy(&entry, id.bytes.end() - sizeof entry, sizeof entry);
  const auto& clique = *static_cast<const std::shared_ptr<Clique>*>(entry);
  const std::lock_guard lock(clique->mutex);
  require(clique->rank_on_gpu.emplace(current_gpu(), rank).second, "two ranks on one GPU");
  *comm = new nccl::Comm{clique, rank, static_cast<std::size_t>(size), current_gpu()};
  return nccl::Result::InProgress;
}

nccl::Result ncclCommGetAsyncError(nccl::Comm* comm, nccl::Result* state) {
  *state = trouble(__func__, comm);
  if (*state != nccl::Result::Success) return nccl::Result::Success;
  if (comm->in_progress) {
    // Whichever thread polls, the call reaches its stream on the communicator's own GPU.
    const OnGpu scope(comm->gpu);
    std::exchange(comm->in_progress, nullptr)();
    *state = nccl::Result::InProgress;
  }
  const std::lock_guard lock(comm->clique->mutex);
  if (comm->clique->rank_on_gpu.size() < comm->size) *state = nccl::Result::InProgress;
  return nccl::Result::Success;
}

nccl::Result ncclCommFinalize(nccl::Comm* comm) {
  return trouble(__func__, comm) == nccl::Result::SystemError ? nccl::Result::SystemError
                                                              : nccl::Result::InProgress;
}

nccl::Result ncclCommDestroy(nccl::Comm* comm) {
  const nccl::Result result = trouble(__func__, comm);
  delete comm;
  return result;
}

nccl::Result ncclCommAbort(nccl::Comm* comm) {
  const nccl::Result result = trouble(__func__, comm);
  if (result == nccl::Result::InProgress) hang();
  {
    const std::lock_guard lock(comm->clique->mutex);
    *comm->aborted = true;
    comm->clique->changed.notify_all();
  }
  delete comm;
  return result;
}

nccl::Result ncclAllGather(const void* in, void* out, std::size_t count, nccl::DataType type,
                           nccl::Comm* comm, void* stream) {
  return issue(__func__, Kind::AllGather, in, out, count, type, comm, stream);
}

nccl::Result ncclReduceScatter(const void* in, void* out, std::size_t count, nccl::DataType type,
                               nccl::Reduction operation, nccl::Comm* comm, void* stream) {
  require(operation == nccl::Reduction::Sum, "a reduction that is not pretended");
  return issue(__func__, Kind::ReduceScatter, in, out, count, type, comm, stream);
}

nccl::Result ncclAllReduce(const void* in, void* out, std::size_t count, nccl::DataType type,
                           nccl::Reduction operation, nccl::Comm* comm, void* stream) {
  require(operation == nccl::Reduction::Sum, "a reduction that is not pretended");
  return issue(__func__, Kind::AllReduce, in, out, count, type, comm, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace overspill::standin
