// The epilogue as a kernel of its own, on sums in local memory. A block takes a batch of whole
// rows, so it waits for no other.
#pragma once

#include "epilogue/two_passes.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct AloneArgs {
  EpilogueArgs epilogue;
  const char* sums;  // from the first token on
  u64 completes_late;
};

template <class Access>
struct StoredSums {
  static constexpr u32 kBatch = kLoadsInFlight;
  const AloneArgs& args;

  SYMHEAP_DEVICE Vec fetch(Place at) const {
    at.token -= args.epilogue.first_token;
    at.vector -= u64(args.epilogue.first_token) * args.epilogue.row_vectors;
    return Access{args.epilogue}.load(args.sums, at);
  }
  SYMHEAP_DEVICE Vec finish(Place, const Vec& v) const { return v; }
};

SYMHEAP_DEVICE Run start_alone(const AloneArgs& args) {
  wait_for_previous_kernel();
  if (!args.completes_late) release_next_kernel();
  return {args.epilogue, blockIdx.x, 0};
}

template <class Access, class Quant>
SYMHEAP_DEVICE void run_alone(const AloneArgs& args) {
  const Run run = start_alone(args);
  const Quant quant(args.epilogue);
  (void)TwoPasses<Access, NoSharedRows, 4>(args.epilogue, run, {})
      .apply(quant, StoredSums<Access>{args});
  if (args.epilogue.first_token == 0) quant.pad();
}

// The same where `sums` holds rows that are already normalised.
template <class Access, class Quant>
SYMHEAP_DEVICE void deliver_alone(const AloneArgs& args) {
  const Run run = start_alone(args);
  const Quant quant(args.epilogue);
  TwoPasses<Access, NoSharedRows, 4>(args.epilogue, run, {})
      .deliver(quant, StoredSums<Access>{args});
  if (args.epilogue.first_token == 0) quant.pad();
}

}  // namespace symheap
