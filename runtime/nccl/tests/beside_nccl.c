// A program that is linked with mock_nccl.c, and runs with the library preloaded.
#include "declarations.h"
#include "ranks.h"

#define OK(call) CHECK((call) == ncclSuccess)

static const char* last_error(void) { return ncclGetLastError(NULL); }

static ncclUniqueId id_from(int maker) {
  ncclUniqueId id;
  if (rank == maker) OK(ncclGetUniqueId(&id));
  share(maker, &id, sizeof id);
  return id;
}

static void check_is_the_mocks(ncclComm_t comm, int own, int size, int id_maker, int max_ctas) {
  for (int groups = 0; groups < 2; ++groups) {
    const int input = 42, expected[] = {own, size, id_maker, max_ctas, groups, 42, 10, 2, 3, 64};
    int told[10];
    for (int i = 0; i < 2 * groups; ++i) OK(ncclGroupStart());
    OK(ncclAllReduce(&input, told, 10, ncclInt32, ncclMin, comm, (cudaStream_t)64));
    for (int i = 0; i < 2 * groups; ++i) OK(ncclGroupEnd());
    CHECK_EACH(told, 10, expected[i]);
  }
}

// Each process has two ranks, as with two GPUs.
static void shared_process(void) {
  int first = getpid(), version;
  share(0, &first, sizeof first);
  OK(ncclGetVersion(&version));
  CHECK(version == 99999);
  for (int repeat = 0; repeat < 2; ++repeat) {
    const ncclUniqueId id = id_from(1);
    ncclComm_t comms[2];
    OK(ncclGroupStart());
    for (int i = 0; i < 2; ++i) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.maxCTAs = 5 + i;
      OK(ncclCommInitRankConfig(comms + i, 2 * ranks, id, 2 * rank + i, &config));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < 2; ++i) {
      check_is_the_mocks(comms[i], 2 * rank + i, 2 * ranks, first, 5 + i);
      OK(ncclCommDestroy(comms[i]));
    }
  }
}

static void init_all(void) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  check_is_the_mocks(comms[1], 1, 2, getpid(), 0);
}

// Two ranks start symheap's job, so NCCL gets the communicator of all three.
static void both_at_once(void) {
  int first = getpid();
  share(0, &first, sizeof first);
  ncclComm_t pair = NULL, all;
  const ncclUniqueId id = id_from(0);
  if (rank < 2) OK(ncclCommInitRank(&pair, 2, id, rank));
  OK(ncclCommInitRank(&all, ranks, id_from(0), rank));
  check_is_the_mocks(all, rank, ranks, first, 0);
  OK(ncclCommRevoke(all, 0));
  if (pair) {
    int both[2];
    OK(ncclAllGather(&rank, both, 1, ncclInt32, pair, NULL));
    CHECK_EACH(both, 2, i);
    CHECK(ncclCommRevoke(pair, 0) == ncclInvalidUsage && strstr(last_error(), "ncclCommRevoke"));
  }
  CHECK(ncclCommRevoke(all, 1) == ncclSystemError && !strcmp(last_error(), "the mock's text"));
  OK(ncclCommDestroy(pair));
  OK(ncclCommDestroy(all));
}

// The ranks disagree on the heap, so symheap's start fails.
static void failed_start(void) {
  int first = getpid();
  share(0, &first, sizeof first);
  setenv("SYMHEAP_HEAP_MIB", rank ? "16" : "32", 1);
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, ranks, id_from(0), rank));
  check_is_the_mocks(comm, rank, ranks, first, 0);
}

int main(int argc, char** argv) {
  const Scenario scenarios[] = {{"shared_process", shared_process},
                                {"init_all", init_all},
                                {"both_at_once", both_at_once},
                                {"failed_start", failed_start}};
  return run_scenario(argc, argv, scenarios, LENGTH(scenarios));
}
