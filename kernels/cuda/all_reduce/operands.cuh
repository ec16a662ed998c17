// Where peers find this rank's data: in the caller's own buffers, or in a staged copy.
#pragma once

#include "prims/barrier.cuh"
#include "prims/sum.cuh"

namespace symheap {

// The host knows where all ranks' buffers are. all_reduce/pooled.cuh has the other case.
struct Given {
  static SYMHEAP_DEVICE const Window& inputs(const CallArgs& args) { return args.inputs; }
  static SYMHEAP_DEVICE const Window& outputs(const CallArgs& args) { return args.outputs; }

  template <class Fabric>
  [[nodiscard]] static SYMHEAP_DEVICE bool enter(const Round& round) {
    return barrier<Fabric, Order::kRelaxed>(round, kEntry);
  }
};

// Peers reach the caller's buffers, which are 16-byte aligned. Nothing is copied.
template <class T, class Places = Given>
struct Direct {
  // Whether the input, and whether the sums, pass through the workspace.
  static constexpr bool kStaged = false, kStagesSums = false;

  const Round& round;

  SYMHEAP_DEVICE View inputs() const { return {Places::inputs(round.args), round.first_byte()}; }
  SYMHEAP_DEVICE View outputs() const { return {Places::outputs(round.args), round.first_byte()}; }

  // Returns once all ranks' inputs can be read. Earlier kernels wrote all of them, so the flag has
  // nothing to release, and later rounds need none.
  template <class Fabric>
  [[nodiscard]] SYMHEAP_DEVICE bool enter() const {
    return round.index > 0 || Places::template enter<Fabric>(round);
  }

  template <class Output>
  SYMHEAP_DEVICE void collect(const Output&) const {}

  // The part of `range` that 16-byte accesses may touch. Across domains the plan sees to it that
  // this is all of it.
  SYMHEAP_DEVICE Range whole(Range range) const {
    const u32 end = least<u32>(range.end, round.bytes() / sizeof(Vec));
    return {least(range.begin, end), end};
  }

  // If `range` ends in a partial vector, one thread sums it in rank order and calls
  // `sink(i, sum)`. Multicast has no 16-bit accesses, so this always goes through peers.
  template <class Sink>
  SYMHEAP_DEVICE void reduce_tail(Range range, Sink sink) const {
    const u32 i = round.bytes() / sizeof(Vec), bytes = round.bytes() % sizeof(Vec);
    if (!range.holds(i) || threadIdx.x != 0) return;
    Sum<T> sum = Sum<T>::identity();
#pragma unroll 1
    for (u32 peer = 0; peer < kRanks; ++peer) sum.add(load_partial<T>(inputs().on(peer, i), bytes));
    sink(i, sum.rounded());
  }

  // Writes that partial vector to all ranks' outputs.
  SYMHEAP_DEVICE void store_tail(u32 i, const Vec& sum) const {
#pragma unroll 1
    for (u32 peer = 0; peer < kRanks; ++peer) {
      store_partial<T>(outputs().on(peer, i), sum, round.bytes() % sizeof(Vec));
    }
  }
};

// The span is copied to the workspace, padded to whole vectors. The result lands at the end of the
// block's scratch space, which is in place if that holds just one span.
template <class T>
struct Staged {
  static constexpr bool kStaged = true, kStagesSums = true;
  // Each load of a copy needs two addresses, so fewer fit in the registers.
  static constexpr u32 kLoads = 6;

  const Round& round;

  SYMHEAP_DEVICE View inputs() const { return round.scratch(round.args.staging); }
  SYMHEAP_DEVICE View outputs() const {
    return inputs().skip(round.args.scratch - round.args.span);
  }

  template <class Fabric>
  [[nodiscard]] SYMHEAP_DEVICE bool enter() const {
    round.input<T>().template send<kLoads>(round.span(), write_to(inputs().on(round.args.rank)));
    return barrier<Fabric>(round, kEntry);
  }

  template <class Output>
  SYMHEAP_DEVICE void collect(const Output& output) const {
    output.receive(round.span(), read_from<kLoads>(outputs().on(round.args.rank)));
  }

  SYMHEAP_DEVICE Range whole(Range range) const { return range; }
  template <class Sink>
  SYMHEAP_DEVICE void reduce_tail(Range, Sink) const {}
  SYMHEAP_DEVICE void store_tail(u32, const Vec&) const {}
};

// For an epilogue: peers read the caller's input, of whole vectors, but the sums are staged.
template <class T, class Places = Given>
struct DirectInput : Staged<T> {
  static constexpr bool kStaged = false;

  SYMHEAP_DEVICE View inputs() const { return Direct<T, Places>{this->round}.inputs(); }

  template <class Fabric>
  [[nodiscard]] SYMHEAP_DEVICE bool enter() const {
    return Direct<T, Places>{this->round}.template enter<Fabric>();
  }
};

// A sink that writes each shard of the span to its owner, into the slot for this rank's message.
template <class Store>
SYMHEAP_DEVICE auto scatter_to(const Round& round, View slots, Store store) {
  const u32 shard = round.args.shard, rank = round.args.rank;
  return [=](u32 i, const Vec& v) { store(slots.on(i / shard, slot_index(rank, i % shard)), v); };
}

}  // namespace symheap
