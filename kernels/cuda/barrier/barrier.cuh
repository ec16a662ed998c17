// The barrier of all ranks, in one block.
//
//   1. Across domains, complete this rank's earlier puts. Stores of earlier kernels are complete.
//   2. Hybrid: meet the domain. Every rank that is heard from in step 3 then speaks for its own.
//   3. Across domains, run an all-gather of nothing: along the rail, or if flat, among all ranks.
#pragma once

#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

template <class Scope, bool kFlat>
SYMHEAP_DEVICE void global_barrier(const CallArgs& args) {
  run_rounds(args, [&](const Round& round) {
    if constexpr (Scope::kCrossesNetwork) {
      const bool have_landed = threadIdx.x != 0 || wait_for_transport(round, Errand::kCompletePuts);
      if (!__syncthreads_and(have_landed)) return false;
    }
    if constexpr (kFlat) {
      round.delay_before(kEntry);
    } else if (!barrier<Unicast, Order::kRelaxed>(round, kEntry)) {
      return false;
    }
    round.delay_before(kExit);
    if constexpr (Scope::kCrossesNetwork) {
      const auto nothing = [](const RailChunk<NoData>&) { return true; };
      return Rail<NoData>(round, 1, 0, kFlat || kRanks == 1)
          .run([](u32) { return RailCut{}; }, nothing, nothing);
    }
    return true;
  });
}

}  // namespace symheap
