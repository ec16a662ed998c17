// The epilogue as a kernel of its own, on sums in local memory. A block takes a batch of whole
// rows, so it waits for no other.
#pragma once

#include "epilogue/residual_norm.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct AloneArgs {
  EpilogueArgs epilogue;
  const char* sums;  // from the first token on
  u64 completes_late;
};

struct AloneMemory {
  RowFactors factors;
  float of_piece[kStatistics][kMaxRunPieces];
};

struct WithinBlock {
  SYMHEAP_DEVICE void post(Statistic which, u32 piece, float value) const {
    shared_memory<AloneMemory>().of_piece[which][piece] = value;
  }
  SYMHEAP_DEVICE bool take(Statistic which, u32 piece, float& value) const {
    value = shared_memory<AloneMemory>().of_piece[which][piece];
    return true;
  }
};

template <class Access>
struct StoredSums {
  static constexpr u32 kBatch = kLoadsInFlight;
  const AloneArgs& args;

  SYMHEAP_DEVICE Vec fetch(Place at) const {
    at.token -= args.epilogue.first_token;
    return Access{args.epilogue}.load(args.sums, at);
  }
  SYMHEAP_DEVICE Vec finish(Place, const Vec& v) const { return v; }
};

template <class Access, template <class> class Quant>
SYMHEAP_DEVICE void run_alone(const AloneArgs& args) {
  wait_for_previous_kernel();
  if (!args.completes_late) release_next_kernel();
  const Run run(args.epilogue, blockIdx.x, 0);
  const ResidualNorm<Access, Quant, WithinBlock> norm(args.epilogue, run, {});
  (void)norm.apply(StoredSums<Access>{args}, args.epilogue.first_token == 0);
}

}  // namespace symheap
