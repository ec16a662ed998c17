#include "symheap.cuh"

using namespace symheap;

struct Args {
  Vec* to;
  const Vec* from;
  u64 vectors;
};

// A producer that lets the next kernel start long before it has written anything.
SYMHEAP_KERNEL(copy_late, Args, 128) {
  release_next_kernel();
  idle_for(2'000'000, [] { return false; });
  transform({0, u32(args.vectors)}, read_from(args.from), write_to(args.to));
}

// A consumer with the fault that is being looked for: no dependency wait.
SYMHEAP_KERNEL(copy_early, Args, 128) {
  transform({0, u32(args.vectors)}, read_from(args.from), write_to(args.to));
}
