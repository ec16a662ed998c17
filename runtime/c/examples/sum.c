// Each rank ends with the sum of all ranks' values. MPI only hands the unique id around.
//
//     mpicc sum.c $(pkg-config --cflags --libs symheap) -o sum
//     mpirun -np 4 ./sum
#include <mpi.h>
#include <stdio.h>
#include <symheap.h>

static void check(symheap_status_t status) {
  if (status == SYMHEAP_OK) return;
  fprintf(stderr, "%s\n", symheap_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  symheap_unique_id_t id;
  if (rank == 0) check(symheap_unique_id(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);

  symheap_runtime_t* runtime;
  symheap_communicator_t* communicator;
  check(symheap_runtime_create(&id, rank, ranks, NULL, &runtime));
  check(symheap_communicator_create(runtime, NULL, &communicator));
  const char* warnings;
  check(symheap_runtime_warnings(runtime, &warnings));
  if (rank == 0 && *warnings) fprintf(stderr, "%s\n", warnings);

  float values[] = {1, 2, (float)rank};
  void* data;
  struct CUstream_st* stream = NULL;  // any cudaStream_t
  check(symheap_alloc(communicator, sizeof values, &data));
  check(symheap_upload(communicator, data, values, sizeof values, stream));
  check(symheap_all_reduce(communicator, data, data, 3, SYMHEAP_DTYPE_FP32, SYMHEAP_REDUCTION_SUM,
                           NULL, stream));
  check(symheap_synchronize(communicator, stream));
  check(symheap_download(communicator, values, data, sizeof values, stream));
  if (rank == 0) printf("%g %g %g\n", values[0], values[1], values[2]);

  check(symheap_communicator_destroy(communicator));
  check(symheap_runtime_destroy(runtime));
  MPI_Finalize();
  return 0;
}
