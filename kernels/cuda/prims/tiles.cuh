// The data loop for memory that any block may touch: a rank's warps draw tiles until none is left.
//
// SMs differ in the bandwidth that they get, so equal shares would end with the slowest. And since
// ranks take turns, all of them move through the message together, which is faster in the heap.
#pragma once

#include "prims/call.cuh"

namespace symheap {

// Whether a call on the callers' buffers may draw tiles. Through CUDA IPC, that order is about ten
// times slower than fixed spans.
SYMHEAP_DEVICE bool may_draw_tiles(const CallArgs& args) { return !args.is_registered; }

// Streams this rank's tiles of `vectors`, which `kTurns` ranks share: all of them, or one. For a
// tile that begins at vector `first`, `source_at(first)` and `sink_at(first)` index from there. The
// whole grid must call it, and at most once in a launch.
template <u32 kTurns = kRanks, class SourceAt, class SinkAt>
SYMHEAP_DEVICE void transform_tiles(const CallArgs& args, u64 vectors, SourceAt source_at,
                                    SinkAt sink_at) {
  constexpr u32 kTile = kWarpLanes * decltype(source_at(0))::kBatch;
  const u32 turn = kTurns == 1 ? 0 : args.rank, all_tiles = u32((vectors + kTile - 1) / kTile),
            tiles = (all_tiles + kTurns - 1 - turn) / kTurns;
  const u32 warps = gridDim.x * (blockDim.x / kWarpLanes), lane = threadIdx.x % kWarpLanes;
#pragma unroll 1
  for (u32 tile = threadIdx.x / kWarpLanes * gridDim.x + blockIdx.x; tile < tiles;) {
    // A warp's first tile needs no ticket. Each tile draws one, so the count ends at 0 again.
    u32 ticket = 0;
    if (lane == 0 && tiles > warps) ticket = atomicInc(&args.watch.state().tickets, tiles - 1);
    const u64 first = (u64(tile) * kTurns + turn) * kTile;
    transform_batch(lane, kWarpLanes, u32(least<u64>(vectors - first, kTile)), source_at(first),
                    sink_at(first));
    tile = warps + __shfl_sync(~0u, ticket, 0);
  }
}

}  // namespace symheap
