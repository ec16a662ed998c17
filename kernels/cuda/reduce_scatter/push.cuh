// Reduce-scatter through the workspace: the reducing half of all_reduce/two_shot_push.cuh.
//
//   1. Write the span of each slice to the rank of this domain that is on its owner's rail.
//   2. Pass a barrier whose release covers that, and sum the W copies in rank order.
//   3. Across domains, reduce-scatter those sums along the rail.
//
// The staging area is reused two epochs later. In place is safe: step 1 has read the whole span.
#pragma once

#include "all_reduce/scope.cuh"
#include "prims/barrier.cuh"
#include "prims/batch.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Scope>
SYMHEAP_DEVICE void scatter_by_push(const BatchArgs& args) {
  run_staged_batch(args, [&](const Round& round, const Slices& slices) {
    const u32 length = slices.vectors(), rank = round.args.rank;
    const View slots = round.scratch(round.args.staging);
    const auto load = [&](u32 n) {
      return slices.of_member<T>(slices.segment.input, n / length).load(n % length);
    };
    transform({0, args.domains * kRanks * length}, loaded<4>(load), [&](u32 n, const Vec& v) {
      const u32 member = n / length;
      store_vec(slots.on(member % kRanks, slot_index(rank, member / kRanks * length + n % length)),
                v);
    });
    if (!barrier<Unicast>(round, kEntry)) return false;

    round.delay_before(kExit);
    const Tensor<T> output = slices.own<T>(slices.segment.output);
    const auto sums = summed<T, kRanks>(
        [&](u32 sender, u32 i) { return load_vec(slots.on(rank, slot_index(sender, i))); });
    if constexpr (Scope::kCrossesNetwork) {
      const Range parts = {0, args.domains * length};
      const Rail<T> rail(round, parts);
      rail.receive(parts, sums);
      __syncthreads();
      if (!rail.exchange()) return false;
      output.receive({0, length}, rail.result());
    } else {
      output.receive({0, length}, sums);
    }
    return true;
  });
}

}  // namespace symheap
