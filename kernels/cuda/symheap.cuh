// The device API for users' own kernels. docs/library.md describes it, and
// runtime/examples/own_kernel.rs uses all of it.
#pragma once

#include "prims/multicast.cuh"
#include "prims/wait.cuh"

namespace symheap {

// `Hardware` or `Emulated`, as the group that compiled the kernel has it.
using Multicast = SYMHEAP_MULTICAST;

// The block copies `vectors` from local memory to `to` on `peer`.
SYMHEAP_DEVICE void put(View to, u32 peer, const Vec* from, u32 vectors) {
  transform({0, vectors}, read_from(from), write_to(to.on(peer)));
}

// The block copies `vectors` from `from` on `peer` to local memory.
SYMHEAP_DEVICE void get(Vec* to, View from, u32 peer, u32 vectors) {
  transform({0, vectors}, read_from(from.on(peer)), write_to(to));
}

// The block sets 64-bit flag number `slot` on `peer`, after all that it has read and written.
SYMHEAP_DEVICE void signal(View flags, u32 slot, u32 peer, u64 value) {
  __syncthreads();
  if (threadIdx.x == 0) store_flag<Order::kRelease>(flags.on<u64>(peer, slot), value);
}

// The block waits until the local `flag`, which `peer` sets, has reached `value`; counters may
// wrap. After false the kernel must return and signal nothing: the communicator has failed.
[[nodiscard]] SYMHEAP_DEVICE bool wait(const Watch& watch, const u64* flag, u32 peer, u64 value) {
  bool arrived = true;
  if (threadIdx.x == 0) {
    arrived = wait_until(watch, {0, kUserKernel, 0}, [&] {
      const u64 seen = load_flag<Order::kAcquire>(flag);
      return Poll{(seen - value) >> 63 == 0, peer % kRanks, value, seen};
    });
    Multicast::after_wait();
  }
  return __syncthreads_and(arrived);
}

}  // namespace symheap
