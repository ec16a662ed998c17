// The part of NCCL's interface that the tests call. With -DNVIDIAS_HEADER they take it from the
// header of NCCL 2.32 instead, which checks this library against that.
#pragma once

#ifdef NVIDIAS_HEADER
#include <nccl.h>
#else
#include <limits.h>
#include <stddef.h>

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow* ncclWindow_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct {
  char internal[128];
} ncclUniqueId;

typedef int ncclResult_t, ncclRedOp_t, ncclDataType_t, ncclScalarResidence_t;
enum {
  ncclSuccess,
  ncclSystemError = 2,
  ncclInvalidArgument = 4,
  ncclInvalidUsage,
  ncclRemoteError
};
enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };
enum { ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64 };
enum { ncclFloat16 = 6, ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat8e4m3 };
enum { ncclScalarDevice, ncclScalarHostImmediate };
enum { NCCL_SPLIT_NOCOLOR = -1, NCCL_WIN_COLL_SYMMETRIC = 1 };

// Its first fields only, as a program has it that was built for an old release.
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
} ncclConfig_t;
#define NCCL_CONFIG_INITIALIZER \
  {sizeof(ncclConfig_t), 0xcafebeef, 21700, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL}

typedef struct {
  size_t size;
  unsigned magic, version;
  void* hints[6];
  void* launchCompletionEvent;
} ncclCollConfig_t;
#define NCCL_COLLCONFIG_INITIALIZER {sizeof(ncclCollConfig_t), 0xcafebeef, 23200, {NULL}, NULL}

const char* ncclGetErrorString(ncclResult_t);
const char* ncclGetLastError(ncclComm_t);
ncclResult_t ncclGetVersion(int*);
ncclResult_t ncclGetUniqueId(ncclUniqueId*);
ncclResult_t ncclCommInitRank(ncclComm_t*, int, ncclUniqueId, int);
ncclResult_t ncclCommInitRankConfig(ncclComm_t*, int, ncclUniqueId, int, ncclConfig_t*);
ncclResult_t ncclCommInitRankScalable(ncclComm_t*, int, int, int, ncclUniqueId*, ncclConfig_t*);
ncclResult_t ncclCommInitAll(ncclComm_t*, int, const int*);
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*);
ncclResult_t ncclCommFinalize(ncclComm_t);
ncclResult_t ncclCommDestroy(ncclComm_t);
ncclResult_t ncclCommAbort(ncclComm_t);
ncclResult_t ncclCommRevoke(ncclComm_t, int);
ncclResult_t ncclCommCount(ncclComm_t, int*);
ncclResult_t ncclCommUserRank(ncclComm_t, int*);
ncclResult_t ncclCommCuDevice(ncclComm_t, int*);
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t*);
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclGroupSimulateEnd(void*);
ncclResult_t ncclMemAlloc(void**, size_t);
ncclResult_t ncclMemFree(void*);
ncclResult_t ncclCommRegister(ncclComm_t, void*, size_t, void**);
ncclResult_t ncclCommDeregister(ncclComm_t, void*);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void*, size_t, ncclWindow_t*, int);
ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t);
ncclResult_t ncclWinGetUserPtr(ncclComm_t, ncclWindow_t, void**);
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t*, void*, ncclDataType_t, ncclScalarResidence_t,
                                      ncclComm_t);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t);

#define BUFFERS const void*, void*, size_t, ncclDataType_t
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclAllGather(BUFFERS, ncclComm_t, cudaStream_t);
ncclResult_t ncclAllGatherConfig(BUFFERS, ncclComm_t, cudaStream_t, const ncclCollConfig_t*);
ncclResult_t ncclAlltoAll(BUFFERS, ncclComm_t, cudaStream_t);
ncclResult_t ncclBroadcast(BUFFERS, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclGather(BUFFERS, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclScatter(BUFFERS, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclBcast(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t);
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t);
#endif
