// A batch across domains. The parts on the rail are the slices of the domains, and a chunk takes
// the same stretch of each. Every chunk has its own stretch of the staging area.
#pragma once

#include "prims/batch.cuh"
#include "prims/rail.cuh"

namespace symheap {

// The last two of the rail's counters: the blocks that have begun a round, and its token once all
// have.
constexpr u32 kBlocksInRound = kRailCounters - 2, kRoundBegun = kRailCounters - 1;

// The length, in whole lines, of which so many `runs` hold `vectors`.
SYMHEAP_DEVICE u32 even_lines(u32 vectors, u32 runs) {
  return ((vectors + runs - 1) / runs + 7) / 8 * 8;
}

// Shares differ in length from round to round, so a block's may lie where another block's did two
// rounds before. The rail does not keep a rank's own blocks that close: a block that has counted
// itself for a put may still be reading. So each waits until all have begun the round before.
[[nodiscard]] SYMHEAP_DEVICE bool keep_blocks_together(const Round& round) {
  const CallArgs& args = round.args;
  if (round.index == 0 || args.rounds < 3 || gridDim.x == 1) return true;
  const auto word = [&](u64 epoch, u32 number) {
    return View{args.workspace, args.rail.flags.start(epoch)}.on<u64>(args.rank, number);
  };
  __syncthreads();
  bool have_begun = true;
  if (threadIdx.x == 0) {
    have_begun = round.index == 1 || wait_until(args.watch, {round.index, kOwnBlocks, 0}, [&] {
                   const u64 seen = load_flag<Order::kAcquire>(word(round.epoch - 1, kRoundBegun));
                   return Poll{seen == round.token() - 1, args.rank, round.token() - 1, seen};
                 });
    // After the wait, so that no flag is set again while a block still needs its last value.
    if (have_begun && is_last_block_at(reinterpret_cast<u32*>(word(round.epoch, kBlocksInRound))))
      store_flag<Order::kRelease>(word(round.epoch, kRoundBegun), round.token());
  }
  return __syncthreads_and(have_begun);
}

// Runs the rail in each round, with `produce` and `deliver` of (chunk, its slices, its staging).
// A vector of a slice takes `footprint` vectors of staging.
template <class T, class Produce, class Deliver>
SYMHEAP_DEVICE void run_batch_on_rail(const BatchArgs& args, u32 footprint, bool sends_first,
                                      Produce produce, Deliver deliver) {
  run_rounds(args.call, [&](const Round& round) {
    if (!keep_blocks_together(round)) return false;
    // Puts carry every block's share whole, so a short piece is spread over all blocks and chunks.
    const Piece piece = piece_of(args, round);
    const Extent all = span_of(piece.segment, piece.number, u64(gridDim.x) * args.call.span);
    const u32 span = even_lines((all.bytes + sizeof(Vec) - 1) / sizeof(Vec), gridDim.x);
    const u32 longest = u32(args.call.rail.scratch);
    const u32 chunks = span > longest ? (span + longest - 1) / longest : 1;
    const u32 share = even_lines(span, chunks);

    const Slices own = Slices{args, piece.segment, all}.part(blockIdx.x, span);
    const auto cut = [&](u32 n) {
      const u32 length = own.part(n, share).vectors();
      return RailCut{{0, args.domains * length}, length};
    };
    const auto with_slices = [&](auto visit) {
      return [&, visit](const RailChunk<T>& chunk) {
        const View staging =
            round.scratch(args.call.staging).skip(chunk.number * share * footprint);
        return visit(chunk, own.part(chunk.number, share), staging);
      };
    };
    return Rail<T>(round, chunks, share, sends_first)
        .run(cut, with_slices(produce), with_slices(deliver));
  });
}

}  // namespace symheap
