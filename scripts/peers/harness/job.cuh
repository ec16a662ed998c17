// One rank of an MPI job whose ranks share a GPU. Any failure ends the whole job, and memory
// lasts until the process ends.
#pragma once

#include <cuda_runtime.h>
#include <mpi.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "sharing.cuh"

constexpr int kMaxRanks = 8;

[[noreturn]] inline void fail(const std::string& why) {
  std::fprintf(stderr, "error: %s\n", why.c_str());
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::abort();
}

inline void check(cudaError_t status, const char* file = __builtin_FILE(),
                  int line = __builtin_LINE()) {
  if (status == cudaSuccess) return;
  fail(std::string(cudaGetErrorString(status)) + " at " + file + ":" + std::to_string(line));
}

// Zeroed device memory.
template <typename T>
T* allocate(size_t count) {
  T* memory;
  check(cudaMalloc(&memory, count * sizeof(T)));
  check(cudaMemset(memory, 0, count * sizeof(T)));
  return memory;
}

template <typename T>
T* upload(const std::vector<T>& values) {
  T* memory = allocate<T>(values.size());
  check(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

struct Job {
  int rank, ranks;
  Sharing sharing;
  // The most in a grid.
  int blocks;
  double hang_seconds = 2;
  // A blocking stream, so that it is ordered with cudaMemset and cudaMemcpy.
  cudaStream_t stream;

  explicit Job(const Sharing& way) : sharing(way) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2 && ranks != 4 && ranks != 8) fail("the harness needs 2, 4 or 8 ranks");
    // The peers size their grids to fill the device, and wait for ever unless all are resident.
    const char* percent = std::getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
    if (!percent || std::atoi(percent) * ranks > (sharing.roomy ? 200 : 100)) {
      fail("run it under scripts/shared-gpu");
    }
    check(cudaSetDevice(0));
    // Under MPS, the device reports only as many SMs as the percentage allows, in whole pairs.
    int sms;
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
    const int share = sharing.roomy ? sms / 4 * 2 : sms;
    sms_to_report = blocks = share / sharing.sms_per_block;
    check(cudaStreamCreate(&stream));
  }

  // The peers' own waits are unbounded. scripts/peers/run looks for these words.
  void wait_for_stream() const {
    const double deadline = MPI_Wtime() + hang_seconds;
    cudaError_t status;
    while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) {
      if (MPI_Wtime() > deadline) fail("the kernels hung");
    }
    check(status);
  }

  // Waits until the device work of all ranks is done. Collective.
  void settle() const {
    wait_for_stream();
    check(cudaDeviceSynchronize());
    MPI_Barrier(MPI_COMM_WORLD);
  }

  // Allocates zeroed memory on every rank, and returns each rank's as mapped here. Collective.
  std::vector<void*> allocate_shared(size_t bytes) const {
    // IPC exports whole pages, which smaller allocations would share.
    constexpr size_t kPage = 2 << 20;
    std::vector<void*> mapped(ranks, allocate<char>((bytes + kPage - 1) / kPage * kPage));
    cudaIpcMemHandle_t own, all[kMaxRanks];
    check(cudaIpcGetMemHandle(&own, mapped[rank]));
    MPI_Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank) continue;
      check(cudaIpcOpenMemHandle(&mapped[peer], all[peer], cudaIpcMemLazyEnablePeerAccess));
    }
    settle();
    return mapped;
  }
};
