// Each rank stamps its peers before a barrier, and finds all of theirs after it.
#include "symheap.cuh"

using namespace symheap;

struct Args {
  Window stamps;     // a word from each rank of the domain, twice, since a peer may be a call ahead
  u64* first_wrong;  // the first call after which a stamp was not there
  u64 call;
  u64 rank;
};

SYMHEAP_KERNEL(stamp, Args, 32) {
  for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) {
    store_scalar(View{args.stamps}.on<u64>(peer, args.call % 2 * kRanks + args.rank),
                 args.call + 1);
  }
}

SYMHEAP_KERNEL(inspect, Args, 32) {
  for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) {
    const u64 seen =
        load_scalar<u64>(View{args.stamps}.on<u64>(args.rank, args.call % 2 * kRanks + peer));
    if (seen != args.call + 1) atomicMin(args.first_wrong, args.call);
  }
}
