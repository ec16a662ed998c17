// Reduce-scatter through the workspace: the reducing half of all_reduce/two_shot_push.cuh.
//
//   1. Write the span of each slice to the rank of this domain that is on its owner's rail.
//   2. Pass a barrier whose release covers that, and sum the W copies in rank order.
//   3. Across domains, reduce-scatter those sums along the rail.
//
// Across domains these steps run for each chunk, while earlier chunks are on the network. A rank
// that is alone in its domain has only step 3.
//
// The staging area is reused two epochs later. In place is safe: step 1 has read what step 3
// writes.
#pragma once

#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/rail_batch.cuh"
#include "prims/scope.cuh"
#include "prims/slices.cuh"

namespace symheap {

template <class T>
SYMHEAP_DEVICE void push_to_rails(const Slices& slices, View slots) {
  const u32 length = slices.vectors(), rank = slices.args.call.rank;
  const Range all = {0, slices.args.domains * kRanks * length};
  transform(all, from_input<T>(slices), [&](u32 n, const Vec& v) {
    const u32 member = n / length;
    store_vec(slots.on(member % kRanks, dealt_index(rank, member / kRanks * length + n % length)),
              v);
  });
}

// The source for step 2.
template <class T>
SYMHEAP_DEVICE auto sums_in(View slots, u32 rank) {
  return summed<T, kRanks>(
      [=](u32 sender, u32 i) { return load_vec(slots.on(rank, slot_index(sender, i))); });
}

template <class T>
SYMHEAP_DEVICE void scatter_by_push(OneDomain, const BatchArgs& args) {
  run_staged_batch(args, [&](const Round& round, const Slices& slices) {
    const View slots = round.scratch(round.args.staging);
    const u32 rank = round.args.rank;
    push_slices<T>(slices, [&](u32 peer, u32 i) { return slots.on(peer, dealt_index(rank, i)); });
    if (!barrier<Unicast>(round, kEntry)) return false;
    round.delay_before(kExit);
    slices.own<T>(slices.segment.output).receive({0, slices.vectors()}, sums_in<T>(slots, rank));
    return true;
  });
}

template <class T>
SYMHEAP_DEVICE void scatter_by_push(AcrossDomains, const BatchArgs& args) {
  const auto produce = [](const RailChunk<T>& chunk, const Slices& slices, View slots) {
    const Round& round = chunk.round;
    if constexpr (kRanks == 1) {
      if (chunk.number == 0) round.delay_before(kEntry);
      chunk.receive(chunk.range, from_input<T>(slices));
    } else {
      push_to_rails<T>(slices, slots);
      if (!barrier<Unicast>(round, kEntry, {chunk.number, chunk.number})) return false;
      chunk.receive(chunk.range, sums_in<T>(slots, round.args.rank));
    }
    if (chunk.number == 0) round.delay_before(kExit);
    return true;
  };
  const auto deliver = [](const RailChunk<T>& chunk, const Slices& slices, View) {
    slices.own<T>(slices.segment.output).receive({0, slices.vectors()}, chunk.result());
    return true;
  };
  run_batch_on_rail<T>(args, args.domains * kRanks, kRanks == 1, produce, deliver);
}

template <class T, class Scope>
SYMHEAP_DEVICE void scatter_by_push(const BatchArgs& args) {
  scatter_by_push<T>(Scope{}, args);
}

}  // namespace symheap
