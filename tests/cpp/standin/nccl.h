#pragma once

#include "src/comm/nccl_abi.h"

namespace overspill::standin {

extern "C" {
nccl::GetVersion ncclGetVersion;
nccl::GetUniqueId ncclGetUniqueId;
nccl::GetErrorString ncclGetErrorString;
nccl::CommInitRankConfig ncclCommInitRankConfig;
nccl::CommGetAsyncError ncclCommGetAsyncError;
nccl::CommFinalize ncclCommFinalize;
nccl::CommDestroy ncclCommDestroy;
nccl::CommAbort ncclCommAbort;
nccl::AllGather ncclAllGather;
nccl::ReduceScatter ncclReduceScatter;
nccl::AllReduce ncclAllReduce;
}

}  // namespace overspill::standin
