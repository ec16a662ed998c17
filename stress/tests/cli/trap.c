// Preloaded into ranks, to strike one at a point that no flag of stress can reach.
//
// TRAP_AT is one of the functions below, or the name of a step on which the ranks vote. There rank
// TRAP_RANK, or every rank if that is not set, raises TRAP_SIGNAL. With signal 0 it sleeps for ever.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Says whether it has struck, which only a rank that wakes again gets to hear.
static int strike_if_named(const void* text, size_t bytes) {
  static atomic_flag has_struck = ATOMIC_FLAG_INIT;
  const char *place = getenv("TRAP_AT"), *victim = getenv("TRAP_RANK");
  if (victim && strcmp(victim, getenv("OMPI_COMM_WORLD_RANK")) != 0) return 0;
  if (!memmem(text, bytes, place, strlen(place)) || atomic_flag_test_and_set(&has_struck)) return 0;
  const int signal = atoi(getenv("TRAP_SIGNAL"));
  while (signal == 0) pause();
  return raise(signal) == 0;
}

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  strike_if_named(__func__, sizeof __func__);
  return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Finalize(void) {
  if (getenv("TRAP_FORBIDS_FINALIZE")) fputs("MPI_Finalize is forbidden\n", stderr);
  strike_if_named(__func__, sizeof __func__);
  return PMPI_Finalize();
}

// A ballot holds its step's name. Rank 0 receives them, and the others send them.
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm world,
              MPI_Request* request) {
  strike_if_named(data, count);
  const int code = PMPI_Isend(data, count, type, to, tag, world, request);
  // Its receiver then has its start, and can get the rest only from this rank.
  static const char long_send[] = "a long send";
  if (count > 8192) strike_if_named(long_send, sizeof long_send);
  return code;
}

// A message as short as a ballot has arrived when this returns.
int MPI_Imrecv(void* data, int count, MPI_Datatype type, MPI_Message* message,
               MPI_Request* request) {
  const int code = PMPI_Imrecv(data, count, type, message, request);
  strike_if_named(data, count);
  return code;
}

// The last act of replacing the report. The first report comes before any watchdog runs.
// A rank that wakes here is ended at once, as the launcher may do.
int rename(const char* from, const char* to) {
  static int reports;
  const int is_later_report = strstr(to, "report.json") && reports++ > 0;
  const int has_woken = is_later_report && strike_if_named(__func__, sizeof __func__);
  int (*real)(const char*, const char*) = dlsym(RTLD_NEXT, __func__);
  const int code = real(from, to);
  if (has_woken) raise(SIGTERM);
  return code;
}
