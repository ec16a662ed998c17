// MoE finalize: a token's row of the input is the weighted sum of its experts' rows.
//
// In a fused kernel each block makes the rows of its own runs, and then the protocol reads them
// back from L2. That needs no change to any protocol, and adds nothing to its registers. Only the
// block itself may read them, so the kernel must be a staged one.
#pragma once

#include "epilogue/alone.cuh"
#include "epilogue/fused.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct ExpertArgs {
  const char* expert_out;
  const int* row_of;
  const float* weights;
  const char* shared_out;  // may be null
  char* input;
  u32 top_k, expert_rows;
};

struct FusedExpertArgs : FusedArgs {
  ExpertArgs experts;
};

struct AloneExpertArgs : AloneArgs {
  ExpertArgs experts;
};

template <class Access>
class Experts {
 public:
  SYMHEAP_DEVICE Experts(const ExpertArgs& args, const EpilogueArgs& rows)
      : args_(args), access_{rows} {}

  SYMHEAP_DEVICE void finalize(const Run& run) const {
#pragma unroll 1
    for (u32 piece = run.pieces().begin + threadIdx.x / kWarpLanes; piece < run.pieces().end;
         piece += blockDim.x / kWarpLanes) {
      const Place at = run.place(piece);
      if (at.exists) access_.store(args_.input, at, row_at(at));
    }
  }

 private:
  using Values = Sum<typename Access::Type>;
  static constexpr u32 kAtOnce = 4;
  static constexpr int kNoExpert = -1;

  SYMHEAP_DEVICE Vec row_at(Place at) const {
    const Vec shared = args_.shared_out ? access_.load(args_.shared_out, at) : Vec{};
    Values sum = {};
#pragma unroll 1
    for (u32 k = 0; k < args_.top_k; k += kAtOnce) add_experts(at, k, sum);
    if (args_.shared_out) sum.add(shared);
    return sum.rounded();
  }

  // All indices are loaded before the first row, and all rows before the first is added.
  SYMHEAP_DEVICE void add_experts(Place at, u32 first, Values& sum) const {
    int rows[kAtOnce];
    float weights[kAtOnce];
    Vec terms[kAtOnce];
#pragma unroll
    for (u32 k = 0; k < kAtOnce; ++k) {
      const u64 choice = u64(at.token) * args_.top_k + first + k;
      const bool exists = first + k < args_.top_k;
      rows[k] = exists ? load_scalar<int>(args_.row_of + choice) : kNoExpert;
      weights[k] = exists ? load_scalar<float>(args_.weights + choice) : 0;
    }
#pragma unroll
    for (u32 k = 0; k < kAtOnce; ++k) terms[k] = expert_vector(at, rows[k]);
#pragma unroll
    for (u32 k = 0; k < kAtOnce; ++k) {
      if (rows[k] == kNoExpert) continue;
      const Values wide = Values::of(terms[k]);
#pragma unroll
      for (u32 i = 0; i < Values::kLanes; ++i) sum.lane[i] += weights[k] * wide.lane[i];
    }
  }

  // A row that does not exist is all NaNs, so that a bad index shows and reads nothing.
  SYMHEAP_DEVICE Vec expert_vector(Place at, u32 row) const {
    if (row >= args_.expert_rows) return {~0u, ~0u, ~0u, ~0u};
    at.token = row;
    at.vector = u64(row) * access_.args.row_vectors + at.column;
    return access_.load(args_.expert_out, at);
  }

  const ExpertArgs& args_;
  const Access access_;
};

template <class Access>
SYMHEAP_DEVICE void finalize_own_runs(const FusedExpertArgs& args) {
  wait_for_previous_kernel();
  const Experts<Access> experts(args.experts, args.epilogue);
#pragma unroll 1
  for (u32 round = 0; round < args.call.rounds; ++round)
    experts.finalize(Run(args.epilogue, round, blockIdx.x));
  __syncthreads();
}

template <class Access>
SYMHEAP_DEVICE void finalize_alone(const AloneExpertArgs& args) {
  Experts<Access>(args.experts, args.epilogue).finalize(start_alone(args));
}

}  // namespace symheap
