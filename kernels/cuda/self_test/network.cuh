// Puts one message to the next rank of the rail, and copies the one that comes from the rank
// before. If it gives up, another launch goes on waiting, and puts nothing.
#pragma once

#include "prims/transform.cuh"
#include "prims/wait.cuh"

namespace symheap {

// Mirrored by runtime/src/collective/self_test.rs. Places count vectors.
constexpr u32 kLength = 64, kSent = 0, kLanded = 64, kSeen = 128, kFlag = 192;
// The word after the flag says how far earlier launches came.
constexpr u64 kFresh = 0, kGaveUp = 1, kCopied = 2;

struct NetworkTestArgs {
  Vec* memory;
  u64 next, previous;
  u64 limit_ns;
};

SYMHEAP_KERNEL(test_network, NetworkTestArgs, kWarpLanes) {
  u64* const flag = reinterpret_cast<u64*>(args.memory + kFlag);
  u64* const progress = flag + 1;
  if (load_flag<Order::kRelaxed>(progress) == kFresh) {
    put_signal(args.memory + kLanded, args.memory + kSent, kLength, flag, 1, args.next);
  }
  bool arrived = true;
  if (threadIdx.x == 0) {
    idle_for(args.limit_ns, [&] { return test_signal(flag, 1, args.previous); });
    arrived = load_flag<Order::kAcquire>(flag) == 1;
    const u64 ticket = start_errand(Errand::kShowArrivals);
    const auto is_shown = [&] { return is_done(Errand::kShowArrivals, ticket); };
    idle_for(args.limit_ns, is_shown);
    arrived = arrived && is_shown();
  }
  arrived = __syncthreads_and(arrived);
  if (threadIdx.x == 0) store_flag<Order::kRelaxed>(progress, arrived ? kCopied : kGaveUp);
  if (!arrived) return;
  // Read here, since the signal promises the data to this kernel, not only to a later one.
  transform({0, kLength}, read_from(args.memory + kLanded), write_to(args.memory + kSeen));
}

}  // namespace symheap
