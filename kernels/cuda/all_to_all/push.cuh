// All-to-all within one domain. Input and output both have a slice for each rank.
//
// Into outputs that peers map, whose slices are whole vectors:
//   1. Pass the entry barrier, which says that the outputs may be overwritten.
//   2. Store each slice of the input to this rank's slice of that peer's output.
//   3. Pass a barrier whose release covers step 2.
//
// Through the workspace, which is reused two epochs later:
//   1. Write each slice to its receiver's staging area.
//   2. Pass a barrier whose release covers that, and copy what has come to the output.
#pragma once

#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/slices.cuh"

namespace symheap {

SYMHEAP_DEVICE void all_to_all_direct(const BatchArgs& args) {
  run_rounds(args.call, [&](const Round& round) {
    if (!barrier<Unicast, Order::kRelaxed>(round, kEntry)) return false;
    for_each_span(args, [&](const Slices& slices) {
      const View outputs = slices.shared(args.call.outputs);
      push_slices<Byte>(slices, [&](u32 peer, u32 i) { return outputs.on(peer, i); });
    });
    return barrier<Unicast>(round, kExit);
  });
}

SYMHEAP_DEVICE void all_to_all_staged(const BatchArgs& args) {
  run_staged_batch(args, [&](const Round& round, const Slices& slices) {
    const View slots = round.scratch(round.args.staging);
    const u32 rank = round.args.rank, length = slices.vectors();
    push_slices<Byte>(slices,
                      [&](u32 peer, u32 i) { return slots.on(peer, dealt_index(rank, i)); });
    if (!barrier<Unicast>(round, kEntry)) return false;
    round.delay_before(kExit);
    const auto load = [&](u32 n) {
      return load_vec(slots.on(rank, dealt_index(n / length, n % length)));
    };
    transform({0, kRanks * length}, loaded<4>(load), to_output(slices));
    return true;
  });
}

}  // namespace symheap
