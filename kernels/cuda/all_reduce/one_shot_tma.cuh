// One-shot whose reads are bulk async copies, so that loads in flight cost no registers.
//
// The protocol is one_shot.cuh's. The span is cut into tiles of one vector a thread, and copy
// number n brings tile n / W of rank n % W into stage n % kStages of shared memory. Thread 0 starts
// the copies; all threads wait on the stage's mbarrier, add their vector, fence, and meet at a
// block barrier, after which the stage is free for copy n + kStages.
#pragma once

#include "all_reduce/one_shot.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
constexpr u32 kStages = 7;

struct Pipeline {
  BulkBarrier landed[kStages];
  alignas(256) Vec tiles[1];  // kStages of blockDim.x vectors
};

// Copies in flight must not land in shared memory that has passed to another block.
SYMHEAP_DEVICE void drain(Pipeline& pipeline, u32 first, u32 end) {
  constexpr u64 kLimitNs = 100'000'000;
#pragma unroll 1
  for (u32 n = first; n < end; ++n) {
    idle_for(kLimitNs, [&] { return pipeline.landed[n % kStages].has_landed(n / kStages); });
  }
}

template <class T>
struct BulkReduce {
  template <class Destination>
  static SYMHEAP_DEVICE bool sum(const Round& round, Range range, View inputs,
                                 const Destination& to) {
    Pipeline& pipeline = shared_memory<Pipeline>();
    Vec* const tiles = pipeline.tiles;
    const u32 copies = (range.size() + blockDim.x - 1) / blockDim.x * kRanks;
    const auto tile_of = [&](u32 n) { return range.part(n / kRanks, blockDim.x); };
    const auto start = [&](u32 n) {
      if (n >= copies) return;
      const Vec* from = inputs.on(n % kRanks, tile_of(n).begin);
      pipeline.landed[n % kStages].start_copy(tiles + n % kStages * blockDim.x, from,
                                              tile_of(n).size());
    };

    if (threadIdx.x == 0) {
      for (BulkBarrier& barrier : pipeline.landed) barrier.open();
      // Covers the barriers, and the peers' writes that the entry barrier acquired.
      fence_bulk();
      for (u32 n = 0; n < kStages; ++n) start(n);
    }
    __syncthreads();

    Sum<T> sum = Sum<T>::identity();
#pragma unroll 1
    for (u32 n = 0; n < copies; ++n) {
      const bool landed = wait_until(round.args.watch, round.site(kReduce), [&] {
        return Poll{pipeline.landed[n % kStages].has_landed(n / kStages), n % kRanks, n, 0};
      });
      sum.add(tiles[n % kStages * blockDim.x + threadIdx.x]);
      fence_bulk_shared();
      if (!__syncthreads_and(landed)) {
        if (threadIdx.x == 0) drain(pipeline, n, least(n + kStages, copies));
        return false;
      }
      if (threadIdx.x == 0) start(n + kStages);
      if (n % kRanks != kRanks - 1) continue;
      const u32 i = tile_of(n).begin + threadIdx.x;
      if (i < range.end) to.store(i, sum.rounded());
      sum = Sum<T>::identity();
    }

    if (threadIdx.x == 0) {
      for (BulkBarrier& barrier : pipeline.landed) barrier.close();
    }
    return true;
  }
};

template <class T, class Fabric, class Scope, class Operands>
SYMHEAP_DEVICE bool one_shot_tma(const Round& round, const Tensor<T>& output) {
  return one_shot<T, Fabric, Scope, Operands, BulkReduce<T>>(round, output);
}

}  // namespace symheap
