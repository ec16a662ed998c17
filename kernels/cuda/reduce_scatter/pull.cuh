// Reduce-scatter of inputs that peers map: the reducing half of all_reduce/two_shot.cuh.
//
//   1. Pass the entry barrier. Earlier kernels wrote the inputs, so it has nothing to release.
//   2. Sum this rank's slice over all ranks into the output: in rank order, or in a switch.
//   3. Pass the exit barrier: the caller may overwrite its input as soon as the kernel ends.
//
// In place is safe: no other rank reads this rank's own slice. Slices are whole vectors.
#pragma once

#include "prims/barrier.cuh"
#include "prims/batch.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Fabric>
SYMHEAP_DEVICE void scatter_by_pull(const BatchArgs& args) {
  run_rounds(args.call, [&](const Round& round) {
    if (!barrier<Fabric, Order::kRelaxed>(round, kEntry)) return false;
    for_each_span(args, [&](const Slices& slices) {
      const auto sums = Fabric::template load_reduce<T>(slices.shared(args.call.inputs));
      slices.own<T>(slices.segment.output).receive({0, slices.vectors()}, sums);
    });
    return barrier<Fabric>(round, kExit);
  });
}

}  // namespace symheap
