// Stands in for the real NCCL. It moves no data, but tells what it was given.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "declarations.h"

struct ncclComm {
  int rank, ranks, id_maker, max_ctas;
};

static int open_groups;

ncclResult_t ncclGetVersion(int* version) { return *version = 99999, ncclSuccess; }
ncclResult_t ncclGroupStart(void) { return ++open_groups, ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return --open_groups, ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return free(comm), ncclSuccess; }
const char* ncclGetLastError(ncclComm_t comm) { return (void)comm, "the mock's text"; }

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return comm && !flags ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  snprintf(id->internal, sizeof id->internal, "mock %d", (int)getpid());
  return ncclSuccess;
}

static ncclResult_t init(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, int max_ctas) {
  if (strncmp(id.internal, "mock ", 5)) return ncclInvalidArgument;
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){rank, ranks, atoi(id.internal + 5), max_ctas};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return init(comm, ranks, id, rank, 0);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init(comm, ranks, id, rank, config->maxCTAs);
}

// As the real one does, it calls its own exported function, which a preload replaces.
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  ncclUniqueId id;
  ncclResult_t status = devices ? ncclInvalidArgument : ncclGetUniqueId(&id);
  for (int rank = 0; rank < count && !status; ++rank)
    status = init(comms + rank, count, id, rank, 0);
  return status;
}

// Writes the communicator's fields, the open groups, and its other arguments.
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const int told[] = {comm->rank,  comm->ranks,        comm->id_maker, comm->max_ctas,
                      open_groups, *(const int*)from,  (int)count,     (int)type,
                      (int)op,     (int)(size_t)stream};
  return memcpy(to, told, sizeof told), ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return ncclAllReduce(from, to, count, type, ncclSum, comm, stream);
}
