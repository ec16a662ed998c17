// Fabrics: the three ways to reach all ranks at once. A protocol takes one as a policy.
//
//   load_reduce<T>(view)        a source: the sum over all ranks
//   store(view)                 a sink: writes to all ranks
//   post(view)                  the same, for data that ranks poll
//   signal<order>(flags, ...)   the whole block sets this rank's flag on all ranks
//   after_wait()                follows each acquire of such a flag
#pragma once

#include "prims/sum.cuh"
#include "prims/window.cuh"

namespace symheap {

// Loads and stores through peer pointers. Sums are in rank order.
struct Unicast {
  static constexpr bool kIsMulticast = false;

  template <class T>
  static SYMHEAP_DEVICE auto load_reduce(View from) {
    return summed<T, kRanks>([=](u32 peer, u32 i) { return load_vec(from.on(peer, i)); });
  }

  static SYMHEAP_DEVICE auto store(View to) {
    return [=](u32 i, const Vec& v) {
#pragma unroll 8
      for (u32 peer = 0; peer < kRanks; ++peer) store_vec(to.on(peer, i), v);
    };
  }

  static SYMHEAP_DEVICE auto post(View to) {
    return [=](u32 i, const Vec& v) {
#pragma unroll 8
      for (u32 peer = 0; peer < kRanks; ++peer) store_vec_relaxed(to.on(peer, i), v);
    };
  }

  template <Order kOrder>
  static SYMHEAP_DEVICE void signal(View flags, u32 slot, u64 value) {
    for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) {
      store_flag<kOrder>(flags.on<u64>(peer, slot), value);
    }
  }

  static SYMHEAP_DEVICE void after_wait() {}
};

// Multicast without a switch. A switch promises no order of summation, so this one adds in reverse:
// nothing tested here can come to rely on rank order.
struct Emulated : Unicast {
  static constexpr bool kIsMulticast = true;

  template <class T>
  static SYMHEAP_DEVICE auto load_reduce(View from) {
    return summed<T, kRanks>([=](u32 k, u32 i) { return load_vec(from.on(kRanks - 1 - k, i)); });
  }
};

// NVSwitch multicast: one instruction reaches every rank.
struct Hardware {
  static constexpr bool kIsMulticast = true;

  template <class T>
  static SYMHEAP_DEVICE auto load_reduce(View from) {
    // Each stands for W loads, so fewer need be in flight.
    return loaded<kLoadsInFlight / 2>(
        [=](u32 i) { return multimem_load_reduce(T{}, from.on_all(i)); });
  }

  static SYMHEAP_DEVICE auto store(View to) {
    return [=](u32 i, const Vec& v) { multimem_store(to.on_all(i), v); };
  }

  static SYMHEAP_DEVICE auto post(View to) { return store(to); }

  template <Order kOrder>
  static SYMHEAP_DEVICE void signal(View flags, u32 slot, u64 value) {
    if (threadIdx.x == 0) multimem_store_flag<kOrder>(flags.on_all<u64>(slot), value);
  }

  // Data is written through one kind of address and read through the other. PTX wants one alias
  // fence on the path between the two, and every such path passes through a wait.
  static SYMHEAP_DEVICE void after_wait() { fence_alias(); }
};

}  // namespace symheap
