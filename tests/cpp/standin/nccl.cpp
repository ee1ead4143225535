// NCCL for ranks that are threads of one process.

#include <nccl.h>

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
      kernels::narrow(kernels::widen(result[i]) + kernels::widen(values[i]), result[i]);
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
  std::shared_ptr<bool> aborted = std::make_shared<bool>();

  /// A non-blocking call reaches its stream only when it has been polled.
  std::function<void()> in_progress;
};

namespace overspill::standin {
namespace {

void take_part(const ncclComm& comm, const Call& call) {
  Clique& clique = *comm.clique;
  std::unique_lock lock(clique.mutex);
  if (*comm.aborted) return;
  const std::uint64_t turn = clique.finished;
  clique.arrived[comm.rank] = call;
  if (clique.arrived.size() == comm.size) {
    kernels::with_type(call.dtype, [&]<typename T>(T) { carry_out<T>(clique.arrived); });
    clique.arrived.clear();
    ++clique.finished;
    clique.changed.notify_all();
  }
  clique.changed.wait(lock, [&] { return clique.finished != turn || *comm.aborted; });
  if (clique.finished == turn) clique.arrived.erase(comm.rank);
}

ncclResult_t issue(Kind kind, const void* in, void* out, std::size_t count, ncclDataType_t type,
                   ncclComm_t comm, cudaStream_t stream) {
  require(comm->gpu == current_gpu(), "the communicator is not one of the current device");
  require(!comm->in_progress, "a call while the one before it is in progress");
  const DType dtype = type == ncclFloat32 ? DType::Float32 : DType::BFloat16;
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
  comm->in_progress = [copy = *comm, call, stream] {
    enqueue(stream, [=] { take_part(copy, call); });
  };
  return ncclInProgress;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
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
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require(config->blocking == 0, "a blocking communicator, which cannot be aborted safely");
  const void* entry = nullptr;
  std::memcpy(&entry, id.internal + sizeof id.internal - sizeof entry, sizeof entry);
  const auto& clique = *static_cast<const std::shared_ptr<Clique>*>(entry);
  const std::lock_guard lock(clique->mutex);
  require(clique->rank_on_gpu.emplace(current_gpu(), rank).second, "two ranks on one GPU");
  *comm = new ncclComm{clique, rank, static_cast<std::size_t>(size), current_gpu()};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->in_progress ? ncclInProgress : ncclSuccess;
  if (comm->in_progress) std::exchange(comm->in_progress, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const std::lock_guard lock(comm->clique->mutex);
    *comm->aborted = true;
    comm->clique->changed.notify_all();
  }
  return ncclCommDestroy(comm);
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(Kind::AllGather, in, out, count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  require(operation == ncclSum, "a reduction that is not pretended");
  return issue(Kind::ReduceScatter, in, out, count, type, comm, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  require(operation == ncclSum, "a reduction that is not pretended");
  return issue(Kind::AllReduce, in, out, count, type, comm, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace overspill::standin
