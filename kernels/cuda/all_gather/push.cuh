// All-gather by stores into outputs that peers map. Within one domain.
//
//   1. Pass the entry barrier, which says that the outputs may be overwritten. A session needs
//      none: its memory has been free since the barrier that ended the last one.
//   2. Store the input to this rank's slice of every rank's output.
//   3. Pass a barrier whose release covers step 2.
#pragma once

#include "prims/barrier.cuh"
#include "prims/batch.cuh"
#include "prims/multicast.cuh"
#include "prims/tiles.cuh"

namespace symheap {

template <class Fabric>
SYMHEAP_DEVICE void push_span(const Slices& slices) {
  const View to = slices.shared(slices.args.call.outputs);
  const Tensor<Byte> input = slices.own<Byte>(slices.segment.input);
  const u32 whole = to.offset % sizeof(Vec) == 0 ? slices.extent.bytes / sizeof(Vec) : 0;
  // Each load feeds W stores, so few loads in flight are enough.
  input.send<4>({0, whole}, Fabric::store(to));
  // Multicast has no accesses of single bytes.
#pragma unroll 1
  for (u32 at = whole * sizeof(Vec) + threadIdx.x; at < slices.extent.bytes; at += blockDim.x) {
    const u8 byte = load_scalar<u8>(slices.segment.input + slices.extent.first_byte + at);
#pragma unroll 1
    for (u32 peer = 0; peer < kRanks; ++peer) store_scalar(to.on<u8>(peer, at), byte);
  }
}

// False, having done nothing, unless the batch is one tensor of whole vectors.
template <class Fabric>
SYMHEAP_DEVICE bool try_push_tiles(const BatchArgs& args) {
  const Segment& only = args.segments[0];
  if (args.segment_count != 1 || !is_whole_vectors(only.input, only.bytes) ||
      only.offset % sizeof(Vec) != 0 || !may_draw_tiles(args.call)) {
    return false;
  }
  const View to = Slices{args, only, {}}.shared(args.call.outputs);
  transform_tiles<1>(
      args.call, only.bytes / sizeof(Vec),
      [&](u64 first) { return read_from<2>(reinterpret_cast<const Vec*>(only.input) + first); },
      [&](u64 first) { return Fabric::store(to.skip(first)); });
  return true;
}

template <class Fabric>
SYMHEAP_DEVICE void gather_by_push(const BatchArgs& args) {
  run_rounds(args.call, [&](const Round& round) {
    if (args.needs_entry && !barrier<Fabric, Order::kRelaxed>(round, kEntry)) return false;
    if (!try_push_tiles<Fabric>(args))
      for_each_span(args, [](const Slices& slices) { push_span<Fabric>(slices); });
    return barrier<Fabric>(round, args.needs_entry ? kExit : kEntry);
  });
}

}  // namespace symheap
