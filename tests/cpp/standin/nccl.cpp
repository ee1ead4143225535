// NCCL for ranks that are threads of one process.

#include <nccl.h>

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
    if constexpr (!std::is_same_v<T, std::byte>) {
      for (std::size_t i = 0; i < result.size(); ++i) {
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

struct ncclComm {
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

/// An error breaks its communicator for good. `ncclInProgress` stands for a call that is to hang.
ncclResult_t trouble(const char* call, ncclComm_t comm = nullptr) {
  const Mishap mishap = mishap_of(call, comm == nullptr ? current_gpu() : comm->gpu);
  const bool fails = mishap == Mishap::Fails || mishap == Mishap::Sticks;
  if (comm != nullptr && fails) comm->broken = true;
  if (fails || (comm != nullptr && comm->broken)) return ncclSystemError;
  return mishap == Mishap::Hangs ? ncclInProgress : ncclSuccess;
}

void take_part(const ncclComm& comm, const Call& call, bool runs) {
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

ncclResult_t issue(const char* name, Kind kind, const void* in, void* out, std::size_t count,
                   ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  require(comm->gpu == current_gpu(), "the communicator is not one of the current device");
  require(!comm->in_progress, "a call while the one before it is in progress");
  require(type != ncclUint8 || kind == Kind::AllGather, "a sum of bytes");
  DType dtype = type == ncclFloat32 ? DType::Float32 : DType::BFloat16;
  if (type == ncclUint8) dtype = DType::Bytes;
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
  const ncclResult_t fate = trouble(name, comm);
  if (fate == ncclSystemError) return fate;
  comm->in_progress = [copy = *comm, call, stream, runs = fate == ncclSuccess] {
    const Issued mine{copy.clique.get(), std::make_shared<std::atomic<bool>>()};
    const Issued before = exchange_last(copy.gpu, mine);
    enqueue(stream, [=] {
      require(before.clique == mine.clique || !before.finished || *before.finished,
              "collectives of two communicators overlap on one GPU");
      take_part(copy, call, runs);
      *mine.finished = true;
    });
  };
  return ncclInProgress;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return trouble(__func__);
}

const char* ncclGetErrorString(ncclResult_t) {
  return "a pretended error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::mutex mutex;
  static std::map<std::size_t, std::shared_ptr<Clique>> cliques;
  const std::lock_guard lock(mutex);
  const void* entry = &(cliques[cliques.size()] = std::make_shared<Clique>());
  std::memcpy(id->internal + sizeof id->internal - sizeof entry, &entry, sizeof entry);
  return trouble(__func__);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require(config->blocking == 0, "a blocking communicator, which cannot be aborted safely");
  if (const ncclResult_t error = trouble(__func__)) return error;
  const void* entry = nullptr;
  std::memcpy(&entry, id.internal + sizeof id.internal - sizeof entry, sizeof entry);
  const auto& clique = *static_cast<const std::shared_ptr<Clique>*>(entry);
  const std::lock_guard lock(clique->mutex);
  require(clique->rank_on_gpu.emplace(current_gpu(), rank).second, "two ranks on one GPU");
  *comm = new ncclComm{clique, rank, static_cast<std::size_t>(size), current_gpu()};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = trouble(__func__, comm);
  if (*state != ncclSuccess) return ncclSuccess;
  if (comm->in_progress) {
    // Whichever thread polls, the call reaches its stream on the communicator's own GPU.
    const OnGpu scope(comm->gpu);
    std::exchange(comm->in_progress, nullptr)();
    *state = ncclInProgress;
  }
  const std::lock_guard lock(comm->clique->mutex);
  if (comm->clique->rank_on_gpu.size() < comm->size) *state = ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return trouble(__func__, comm) == ncclSystemError ? ncclSystemError : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ncclResult_t result = trouble(__func__, comm);
  delete comm;
  return result;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ncclResult_t result = trouble(__func__, comm);
  if (result == ncclInProgress) hang();
  {
    const std::lock_guard lock(comm->clique->mutex);
    *comm->aborted = true;
    comm->clique->changed.notify_all();
  }
  delete comm;
  return result;
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(__func__, Kind::AllGather, in, out, count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  require(operation == ncclSum, "a reduction that is not pretended");
  return issue(__func__, Kind::ReduceScatter, in, out, count, type, comm, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  require(operation == ncclSum, "a reduction that is not pretended");
  return issue(__func__, Kind::AllReduce, in, out, count, type, comm, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace overspill::standin
