// Each rank fetches its left neighbour's values and hands them on to its right one. Then all ranks
// sum what they received, through multicast.
#include "symheap.cuh"

using namespace symheap;

struct Args {
  Watch watch;
  Window values, inbox, sums, flags;
  Vec* fetched;
  u64 step;  // larger at each launch, so that the flags need no reset
  u32 rank;
  u32 vectors;
};

// Waits until every rank has been here. Flags `first` to `first + kRanks` are its own.
SYMHEAP_DEVICE bool meet(const Args& args, u32 first) {
  const View flags{args.flags};
  for (u32 peer = 0; peer < kRanks; ++peer) signal(flags, first + args.rank, peer, args.step);
  for (u32 peer = 0; peer < kRanks; ++peer) {
    if (!wait(args.watch, flags.on<u64>(args.rank, first + peer), peer, args.step)) return false;
  }
  return true;
}

SYMHEAP_KERNEL(rotate_and_sum, Args, 128) {
  const u32 left = (args.rank + kRanks - 1) % kRanks, right = (args.rank + 1) % kRanks;
  if (!meet(args, 0)) return;
  get(args.fetched, View{args.values}, left, args.vectors);
  put(View{args.inbox}, right, args.fetched, args.vectors);

  if (!meet(args, kRanks)) return;
  const Range share = Range{0, args.vectors}.part(args.rank, (args.vectors + kRanks - 1) / kRanks);
  transform(share, Multicast::load_reduce<F32>(View{args.inbox}),
            Multicast::store(View{args.sums}));
  if (!meet(args, 2 * kRanks)) return;
}
