// A program for NCCL that gets only this library. On the simulator, device memory is host memory.
#include "declarations.h"
#include "ranks.h"

#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(status, words, call) CHECK((call) == status && strstr(last_error(), words))

enum { kRanks = 3, kCount = 37 };

static const char* last_error(void) { return ncclGetLastError(NULL); }

static ncclUniqueId new_id(void) {
  ncclUniqueId id;
  if (rank == 0) OK(ncclGetUniqueId(&id));
  share(0, &id, sizeof id);
  return id;
}

static ncclComm_t new_world(void) {
  ncclComm_t world;
  OK(ncclCommInitRank(&world, ranks, new_id(), rank));
  return world;
}

static void destroy(ncclComm_t comm) {
  ncclResult_t error;
  OK(ncclCommGetAsyncError(comm, &error));
  OK(error);
  OK(ncclCommDestroy(comm));
}

static void arithmetic(void) {
  const ncclComm_t world = new_world();
  const Type types[] = {{ncclInt8, kSigned, 1},  {ncclUint8, kUnsigned, 1},
                        {ncclInt32, kSigned, 4}, {ncclUint32, kUnsigned, 4},
                        {ncclInt64, kSigned, 8}, {ncclUint64, kUnsigned, 8},
                        {ncclFloat16, kIeee, 2}, {ncclFloat32, kIeee, 4},
                        {ncclFloat64, kIeee, 8}, {ncclBfloat16, kBrain, 2}};
  for (size_t t = 0; t < LENGTH(types); ++t) {
    uint64_t data[kCount] = {0}, expected[kCount] = {0};
    store_terms(types[t], data, expected, kCount);
    OK(ncclAllReduce(data, data, kCount, types[t].code, ncclAvg, world, NULL));
    CHECK(!memcmp(data, expected, sizeof data));
  }
  const int reductions[][2] = {{ncclSum, 9}, {ncclProd, 24}, {ncclMin, 2}, {ncclMax, 4}};
  for (size_t r = 0; r < LENGTH(reductions); ++r) {
    int own = rank + 2, result;
    OK(ncclAllReduce(&own, &result, 1, ncclInt32, reductions[r][0], world, NULL));
    CHECK(result == reductions[r][1]);
  }
  destroy(world);
}

static void premultiplied(void) {
  const ncclComm_t world = new_world();
  const Type types[] = {
      {ncclInt32, kSigned, 4}, {ncclBfloat16, kBrain, 2}, {ncclFloat64, kIeee, 8}};
  for (size_t t = 0; t < LENGTH(types); ++t) {
    for (int is_late = 0; is_late < 2; ++is_late) {
      // The second input is not aligned, and its scalar is read only when the call runs.
      const Type type = types[t];
      uint64_t room[kCount + 1], output[kCount] = {0}, expected[kCount] = {0}, scalar = 0;
      char* input = (char*)room + is_late * type.size;
      ncclRedOp_t op;
      store(type, &scalar, 0, is_late ? 0 : -rank - 1);
      OK(ncclRedOpCreatePreMulSum(&op, &scalar, type.code,
                                  is_late ? ncclScalarDevice : ncclScalarHostImmediate, world));
      store(type, &scalar, 0, is_late ? -rank - 1 : 0);
      for (int i = 0; i < kCount; ++i) {
        store(type, input, i, i + rank);
        store(type, expected, i, -(i + 2 * (i + 1) + 3 * (i + 2)));
      }
      OK(ncclGroupStart());
      OK(ncclAllReduce(input, output, kCount, type.code, op, world, NULL));
      OK(ncclRedOpDestroy(op, world));
      OK(ncclGroupEnd());
      CHECK(!memcmp(output, expected, sizeof output));
      REFUSED(ncclInvalidArgument, "op",
              ncclAllReduce(input, input, 1, type.code, op, world, NULL));
    }
  }
  destroy(world);
}

// Every collective, apart and then in place, on a communicator in which this is rank `own`.
static void check_collectives(ncclComm_t comm, int own) {
  int found, size, one[kCount], all[kRanks * kCount], other[kRanks * kCount];
  OK(ncclCommUserRank(comm, &found));
  OK(ncclCommCount(comm, &size));
  CHECK(found == own && size == kRanks);
  for (int in_place = 0; in_place < 2; ++in_place) {
    int *slice = in_place ? all + own * kCount : one, *whole = in_place ? all : other;
    FILL(all, size * kCount, -1);
    FILL(slice, kCount, own * kCount + i);
    OK(ncclAllGather(slice, all, kCount, ncclInt32, comm, NULL));
    CHECK_EACH(all, size * kCount, i);
    OK(ncclReduceScatter(all, slice, kCount, ncclInt32, ncclSum, comm, NULL));
    CHECK_EACH(slice, kCount, size * (own * kCount + i));

    OK(ncclGather(slice, own == 2 ? all : NULL, kCount, ncclInt32, 2, comm, NULL));
    if (own == 2) CHECK_EACH(all, size * kCount, size * i);
    FILL(all, size * kCount, 1000 * own + i);
    OK(ncclScatter(own == 0 ? all : NULL, slice, kCount, ncclInt32, 0, comm, NULL));
    CHECK_EACH(slice, kCount, own * kCount + i);

    FILL(all, size * kCount, 1000 * own + i);
    OK(ncclAlltoAll(all, whole, kCount, ncclInt32, comm, NULL));
    CHECK_EACH(whole, size * kCount, 1000 * (i / kCount) + own * kCount + i % kCount);

    FILL(all, kCount, 1000 * own + i);
    OK(ncclReduce(all, own == 0 ? whole : NULL, kCount, ncclInt32, ncclSum, 0, comm, NULL));
    CHECK_EACH(own == 0 ? whole : all, kCount, own == 0 ? 3000 + 3 * i : 1000 * own + i);
    OK(in_place ? ncclBcast(all, kCount, ncclInt32, 2, comm, NULL)
                : ncclBroadcast(own == 2 ? all : NULL, whole, 4 * kCount, ncclFloat8e4m3, 2, comm,
                                NULL));
    CHECK_EACH(whole, kCount, 2000 + i);

    // On two streams, in nested groups, and with an empty message that nobody receives.
    FILL(all, kCount, 1000 * own + i);
    OK(ncclGroupStart());
    OK(ncclSend(NULL, 0, ncclInt32, (own + 1) % size, comm, NULL));
    OK(ncclGroupStart());
    OK(ncclSend(all, kCount, ncclInt32, (own + 1) % size, comm, NULL));
    OK(ncclGroupEnd());
    OK(ncclRecv(whole, kCount, ncclInt32, (own + size - 1) % size, comm, (cudaStream_t)8));
    OK(ncclGroupEnd());
    CHECK_EACH(whole, kCount, 1000 * ((own + size - 1) % size) + i);
  }
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, comm, NULL));
}

static void collectives(void) {
  const ncclComm_t world = new_world();
  check_collectives(world, rank);

  // More than the workspace starts with.
  enum { kLarge = 300000 };
  static int large[kLarge];
  FILL(large, kLarge, rank + i);
  OK(ncclAllReduce(large, large, kLarge, ncclInt32, ncclSum, world, NULL));
  CHECK_EACH(large, kLarge, 3 + 3 * i);
  destroy(world);
}

static void subsets(void) {
  const ncclComm_t world = new_world();
  ncclComm_t rotated, reversed, pair, again;
  OK(ncclCommSplit(world, 7, (rank + 1) % ranks, &rotated, NULL));
  check_collectives(rotated, (rank + 1) % ranks);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.maxCTAs = 1, config.blocking = 0;
  ncclUniqueId id = new_id();
  OK(ncclCommInitRankScalable(&reversed, ranks, 2 - rank, 1, &id, &config));
  check_collectives(reversed, 2 - rank);

  // Equal keys keep the parent's order. Then the same two meet by an id, without rank 1.
  OK(ncclCommSplit(reversed, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, 0, &pair, NULL));
  CHECK(!pair == (rank == 1));
  OK(ncclCommAbort(reversed));
  id = new_id();
  if (pair) {
    int members[4];
    OK(ncclGroupStart());
    OK(ncclCommInitRankConfig(&again, 2, id, rank / 2, &config));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    OK(ncclAllGather(&rank, members, 1, ncclInt32, pair, NULL));
    OK(ncclAllGather(&rank, members + 2, 1, ncclInt32, again, NULL));
    OK(ncclGroupEnd());
    CHECK_EACH(members, 4, i % 3 ? 0 : 2);
    destroy(pair);
    destroy(again);
  }
  destroy(world);
  OK(ncclCommFinalize(rotated));
  REFUSED(ncclInvalidUsage, "finalized", ncclBcast(&id, 1, ncclInt8, 0, rotated, NULL));
  destroy(rotated);

  // That was the job's last communicator, so other ranks can start the next.
  id = new_id();
  if (rank > 0) OK(ncclCommInitRank(&pair, 2, id, rank - 1));
  REFUSED(ncclInvalidUsage, "not together", ncclCommInitRank(&again, ranks, new_id(), rank));
  meet();
}

static void registration(void) {
  const ncclComm_t world = new_world();
  void *memory, *handle, *found;
  ncclWindow_t window, overlapping;
  OK(ncclMemAlloc(&memory, 4096));
  OK(ncclCommRegister(world, memory, 4096, &handle));
  OK(ncclCommWindowRegister(world, memory, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclCommWindowRegister(world, memory, 64, &overlapping, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclWinGetUserPtr(world, window, &found));
  CHECK(found == memory);
  int* data = memory;
  FILL(data, 1024, rank + i);
  OK(ncclAllReduce(data, data, 1024, ncclInt32, ncclSum, world, NULL));
  CHECK_EACH(data, 1024, 3 + 3 * i);

  // One rank may deregister alone.
  if (rank == 1) {
    OK(ncclCommWindowDeregister(world, window));
    OK(ncclCommDeregister(world, handle));
    REFUSED(ncclInvalidArgument, "win", ncclCommWindowDeregister(world, window));
  }
  destroy(world);
  OK(ncclMemFree(memory));
  REFUSED(ncclInvalidArgument, "freed", ncclMemFree(memory));
}

static void refuse_bad_starts(void) {
  ncclComm_t comms[2];
  ncclUniqueId id = {{0}};
  ncclConfig_t config = {0};
  REFUSED(ncclInvalidArgument, "commId", ncclCommInitRank(comms, 1, id, 0));
  id = new_id();
  REFUSED(ncclInvalidArgument, "rank", ncclCommInitRank(comms, 1, id, 1));
  REFUSED(ncclInvalidArgument, "config", ncclCommInitRankConfig(comms, 1, id, 0, &config));
  setenv("SYMHEAP_TIMEOUT", "soon", 1);
  REFUSED(ncclInvalidArgument, "SYMHEAP_TIMEOUT", ncclCommInitRank(comms, 1, id, 0));
  unsetenv("SYMHEAP_TIMEOUT");
  setenv("NCCL_COMM_ID", "localhost:0", 1);
  REFUSED(ncclInvalidUsage, "NCCL_COMM_ID", ncclGetUniqueId(&id));
  unsetenv("NCCL_COMM_ID");
  REFUSED(ncclInvalidUsage, "only NCCL", ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclCommInitRank(comms + i, 2, id, i));
  REFUSED(ncclInvalidUsage, "in one process", ncclGroupEnd());
  CHECK(!comms[0] && !comms[1]);
  REFUSED(ncclInvalidUsage, "no group", ncclGroupEnd());
}

static void refusals(void) {
  int x = 1, y = 0, version;
  OK(ncclGetVersion(&version));
  CHECK(version >= 22800 && !*last_error() && *ncclGetErrorString(ncclRemoteError));
  refuse_bad_starts();

  const ncclComm_t comm = new_world();
  REFUSED(ncclInvalidArgument, "datatype", ncclAllGather(&x, &y, 1, 99, comm, NULL));
  REFUSED(ncclInvalidArgument, "recvbuff", ncclAllGather(&x, NULL, 1, ncclInt32, comm, NULL));
  REFUSED(ncclInvalidArgument, "1 TiB", ncclAllGather(&x, &y, SIZE_MAX, ncclInt32, comm, NULL));
  REFUSED(ncclInvalidArgument, "root", ncclBcast(&x, 1, ncclInt32, 1, comm, NULL));
  REFUSED(ncclInvalidArgument, "null", ncclCommCuDevice(NULL, &y));
  REFUSED(ncclInvalidUsage, "FP8", ncclAllReduce(&x, &y, 1, ncclFloat8e4m3, ncclSum, comm, NULL));
  REFUSED(ncclInvalidUsage, "ncclCommRevoke", ncclCommRevoke(comm, 0));

  // One bad call cancels its whole group.
  OK(ncclGroupStart());
  OK(ncclAllGather(&x, &y, 1, ncclInt32, comm, NULL));
  REFUSED(ncclInvalidArgument, "peer", ncclSend(&x, 1, ncclInt32, -1, comm, NULL));
  REFUSED(ncclInvalidArgument, "peer", ncclGroupEnd());
  OK(ncclGroupStart());
  OK(ncclAllGather(&x, &y, 1, ncclInt32, comm, NULL));
  REFUSED(ncclInvalidUsage, "estimate", ncclGroupSimulateEnd(NULL));
  CHECK(y == 0);

  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclAllGatherConfig(&x, &y, 1, ncclInt32, comm, NULL, &config));
  CHECK(y == 1);
  config.launchCompletionEvent = (void*)&x;
  REFUSED(ncclInvalidUsage, "Event", ncclAllGatherConfig(&x, &y, 1, ncclInt32, comm, 0, &config));
  destroy(comm);
  REFUSED(ncclInvalidArgument, "destroyed", ncclCommCount(comm, &y));
}

static void skipped_call(void) {
  const ncclComm_t world = new_world();
  int both[2];
  if (rank == 0) OK(ncclAllGather(&rank, both, 1, ncclInt32, world, NULL));
  ncclResult_t error;
  do {
    usleep(10000);
    OK(ncclCommGetAsyncError(world, &error));
  } while (!error || strstr(last_error(), "gave up waiting"));
  REFUSED(ncclRemoteError, "rank 1", error);
  fprintf(stderr, "last error: %s\n", last_error());
  meet();
  OK(ncclCommAbort(world));
}

static ncclComm_t left_open;

// As the destructor of a static object would, it runs after the library's own handler.
static void destroy_at_exit(void) {
  if (ncclGroupStart() || ncclCommDestroy(left_open) || ncclGroupEnd()) _exit(1);
}

// Rank 0 goes on for a while, which would be time enough to find the others dead.
static void exit_without_destroying(void) {
  if (rank == 1) atexit(destroy_at_exit);
  const ncclComm_t world = left_open = new_world();
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
  meet();
  if (rank > 0) return;
  sleep(3);
  ncclResult_t error;
  OK(ncclCommGetAsyncError(world, &error));
  OK(error);
}

int main(int argc, char** argv) {
  const Scenario scenarios[] = {
      {"arithmetic", arithmetic},     {"premultiplied", premultiplied},
      {"collectives", collectives},   {"subsets", subsets},
      {"registration", registration}, {"refusals", refusals},
      {"skipped_call", skipped_call}, {"exit_without_destroying", exit_without_destroying}};
  return run_scenario(argc, argv, scenarios, LENGTH(scenarios));
}
