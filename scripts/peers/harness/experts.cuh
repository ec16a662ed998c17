// Operands for a MoE finalize, routed as in `stress bench`.
#pragma once

#include "oracle.cuh"

namespace oracle {

// One choice in eight has no expert.
__device__ inline int row_of(int seed, int rank, uint32_t choice, int tokens) {
  const uint32_t bits = hash(seed, rank, ~choice);
  return bits % 8 == 0 ? -1 : int(bits / 8 % (tokens * Experts::kTopK));
}

// The shared expert's output is `input`. It makes up the difference between the other experts and
// the input of a plain call, so that the same outputs are due. All of that is exact in bf16.
static __global__ void route(Operands operands, int seed, int rank, int tokens, int hidden) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, elements = tokens * hidden;
  if (index >= elements) return;
  const uint32_t token = index / hidden, column = index % hidden;
  float shared = value(seed, rank, index);
  for (int k = 0; k < Experts::kTopK; ++k) {
    const uint32_t choice = token * Experts::kTopK + k, own = k * elements + index;
    const int row = row_of(seed, rank, choice, tokens);
    const float weight = k % 2 ? -1 : 1;
    operands.experts.out[own] = value(seed, kExpert, own);
    if (row >= 0) shared -= weight * value(seed, kExpert, row * hidden + column);
    if (column != 0) continue;
    operands.experts.row_of[choice] = row;
    operands.experts.weight[choice] = weight;
  }
  operands.input[index] = shared;
}

// After `generate`.
inline void generate_experts(const Job& job, const Call& call, int seed) {
  const Shape& shape = call.shape;
  const unsigned blocks = (shape.elements() + kThreads - 1) / kThreads;
  route<<<blocks, kThreads, 0, job.stream>>>(call.operands, seed, job.rank, shape.tokens,
                                             shape.hidden);
  check(cudaGetLastError());
}

}  // namespace oracle
