// The engine's declarations of NCCL, beside NCCL's own header where the machine has one.

#include "src/comm/nccl_abi.h"

#include <gtest/gtest.h>

#if __has_include(<nccl.h>)
#include <nccl.h>

#include <cstring>
#include <type_traits>

namespace overspill::nccl {
namespace {

/// What NCCL's header calls one of our types.
template <typename Ours>
struct Their {
  using Type = Ours;
};

template <typename Ours>
using Theirs = typename Their<Ours>::Type;

template <typename Ours>
struct Their<Ours*> {
  using Type = Theirs<Ours>*;
};

template <typename Returned, typename... Arguments>
struct Their<Returned(Arguments...)> {
  using Type = Theirs<Returned>(Theirs<Arguments>...);
};

// clang-format off
template <> struct Their<Result> { using Type = ncclResult_t; };
template <> struct Their<DataType> { using Type = ncclDataType_t; };
template <> struct Their<Reduction> { using Type = ncclRedOp_t; };
template <> struct Their<Comm> { using Type = ncclComm; };
template <> struct Their<UniqueId> { using Type = ncclUniqueId; };
template <> struct Their<Config> { using Type = ncclConfig_t; };
// clang-format on

/// We pass streams as `void*`.
template <typename Returned, typename... Arguments>
auto without_cuda(Returned (*)(Arguments...)) -> Returned (*)(
    std::conditional_t<std::is_same_v<Arguments, cudaStream_t>, void*, Arguments>...);

#define EXPECT_SAME_SIGNATURE(name) \
  EXPECT_TRUE((std::is_same_v<Theirs<name>*, decltype(without_cuda(&nccl##name))>))

TEST(NcclAbi, FunctionsHaveTheHeadersSignatures) {
  EXPECT_SAME_SIGNATURE(GetVersion);
  EXPECT_SAME_SIGNATURE(GetUniqueId);
  EXPECT_SAME_SIGNATURE(GetErrorString);
  EXPECT_SAME_SIGNATURE(CommInitRankConfig);
  EXPECT_SAME_SIGNATURE(CommGetAsyncError);
  EXPECT_SAME_SIGNATURE(CommFinalize);
  EXPECT_SAME_SIGNATURE(CommDestroy);
  EXPECT_SAME_SIGNATURE(CommAbort);
  EXPECT_SAME_SIGNATURE(AllGather);
  EXPECT_SAME_SIGNATURE(ReduceScatter);
  EXPECT_SAME_SIGNATURE(AllReduce);
}

template <typename Ours>
bool same(Ours ours, Theirs<Ours> theirs) {
  return sizeof ours == sizeof theirs && static_cast<int>(ours) == static_cast<int>(theirs);
}

TEST(NcclAbi, ConstantsAndStructuresAreTheHeaders) {
  EXPECT_TRUE(same(Result::Success, ncclSuccess));
  EXPECT_TRUE(same(Result::SystemError, ncclSystemError));
  EXPECT_TRUE(same(Result::InProgress, ncclInProgress));
  EXPECT_TRUE(same(DataType::Uint8, ncclUint8));
  EXPECT_TRUE(same(DataType::Float32, ncclFloat32));
  EXPECT_TRUE(same(DataType::BFloat16, ncclBfloat16));
  EXPECT_TRUE(same(Reduction::Sum, ncclSum));
  EXPECT_EQ(sizeof(UniqueId), sizeof(ncclUniqueId));

  const Config ours;
  ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  theirs.size = sizeof ours;
  theirs.version = NCCL_VERSION(2, 14, 0);
  theirs.blocking = 0;
  EXPECT_EQ(std::memcmp(&ours, &theirs, sizeof ours), 0);
}

}  // namespace
}  // namespace overspill::nccl
#else
TEST(NcclAbi, IsTheHeaders) {
  GTEST_SKIP() << "This machine has no nccl.h.";
}
#endif
