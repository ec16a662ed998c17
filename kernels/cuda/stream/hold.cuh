// Keeps a stream busy until the host lets go, or for a time.
#pragma once

#include "prims/wait.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct HoldArgs {
  const u64* released;  // in host memory: the last ticket let go
  u64 ticket;
  u64 limit_ns;
};

SYMHEAP_KERNEL(hold, HoldArgs, kWarpLanes) {
  idle_for(args.limit_ns, [&] { return load_flag<Order::kRelaxed>(args.released) >= args.ticket; });
}

}  // namespace symheap
