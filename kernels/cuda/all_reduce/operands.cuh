// Where peers find this rank's data: in the caller's own buffers, or in a staged copy.
#pragma once

#include "prims/call.cuh"

namespace symheap {

// Peers reach the caller's buffers, which are 16-byte aligned. Nothing is copied.
template <class T>
struct Direct {
  static constexpr bool kStaged = false;
  // Earlier kernels wrote the input, so the entry flag has nothing to release.
  static constexpr Order kEntryOrder = Order::kRelaxed;

  const Round& round;

  SYMHEAP_DEVICE View inputs() const { return {round.args.inputs, round.first_byte()}; }
  SYMHEAP_DEVICE View outputs() const { return {round.args.outputs, round.first_byte()}; }
  SYMHEAP_DEVICE void publish_input() const {}
  SYMHEAP_DEVICE void collect_output() const {}

  // The part of `range` that 16-byte accesses may touch.
  SYMHEAP_DEVICE Range whole(Range range) const {
    return {range.begin, least<u32>(range.end, round.bytes() / sizeof(Vec))};
  }

  // If `range` ends in a partial vector, one thread sums it in rank order and calls
  // `sink(i, sum, bytes)`. Multicast has no 16-bit accesses, so this always goes through peers.
  template <class Sink>
  SYMHEAP_DEVICE void reduce_tail(Range range, Sink sink) const {
    const u32 i = round.bytes() / sizeof(Vec), bytes = round.bytes() % sizeof(Vec);
    if (!range.holds(i) || threadIdx.x != 0) return;
    Sum<T> sum = Sum<T>::negative_zero();
#pragma unroll 1
    for (u32 peer = 0; peer < kRanks; ++peer) sum.add(load_partial<T>(inputs().on(peer, i), bytes));
    sink(i, sum.rounded(), bytes);
  }
};

// The span is copied to the workspace, padded to whole vectors, and reduced there in place.
template <class T>
struct Staged {
  static constexpr bool kStaged = true;
  static constexpr Order kEntryOrder = Order::kRelease;

  const Round& round;

  SYMHEAP_DEVICE View inputs() const { return round.scratch(round.args.staging, round.args.span); }
  SYMHEAP_DEVICE View outputs() const { return inputs(); }

  SYMHEAP_DEVICE void publish_input() const {
    round.input<T>().send(round.span(), write_to(inputs().on(round.args.rank)));
  }
  SYMHEAP_DEVICE void collect_output() const {
    round.output<T>().receive(round.span(), read_from(outputs().on(round.args.rank)));
  }

  SYMHEAP_DEVICE Range whole(Range range) const { return range; }
  template <class Sink>
  SYMHEAP_DEVICE void reduce_tail(Range, Sink) const {}
};

}  // namespace symheap
