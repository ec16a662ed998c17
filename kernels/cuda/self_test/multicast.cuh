// Uses each multicast instruction once, on values that the host knows. It waits for nobody.
#pragma once

#include "prims/multicast.cuh"

namespace symheap {

// Mirrored by runtime/src/collective/self_test.rs. Places count vectors from the window's start.
constexpr u32 kTerms = 0, kSums = 96, kStores = 192, kFlags = 288;

struct MulticastTestArgs {
  Vec pattern;
  u64 rank;
  Window memory;
};

SYMHEAP_KERNEL(test_multicast, MulticastTestArgs, kWarpLanes) {
  const View memory{args.memory};
  Vec* const sums = memory.on(args.rank, kSums + threadIdx.x);
  store_vec(sums, multimem_load_reduce(Bf16{}, memory.on_all(kTerms + threadIdx.x)));
  store_vec(sums + 32, multimem_load_reduce(F16{}, memory.on_all(kTerms + 32 + threadIdx.x)));
  store_vec(sums + 64, multimem_load_reduce(F32{}, memory.on_all(kTerms + 64 + threadIdx.x)));
  if (threadIdx.x != 0) return;
  multimem_store(memory.on_all(kStores + args.rank), args.pattern);
  multimem_store_flag<Order::kRelease>(memory.skip(kFlags).on_all<u64>(args.rank), ~args.rank);
}

}  // namespace symheap
