// The floor: one read and one write of every byte, as fast as this rank's SMs can.
#include "prims/transform.cuh"

using namespace symheap;

struct CopyArgs {
  Vec* to;
  const Vec* from;
  u64 vectors;
};

SYMHEAP_KERNEL(copy, CopyArgs, 512) {
  wait_for_previous_kernel();
  release_next_kernel();
  const u64 share = ((args.vectors + gridDim.x - 1) / gridDim.x + 7) / 8 * 8;
  const u64 first = least(blockIdx.x * share, args.vectors);
  const Range range = {0, u32(least(share, args.vectors - first))};
  transform(range, read_from(args.from + first), write_to(args.to + first));
}
