// Random inputs that every rank can recompute, and the check of a call's outputs against them.
#pragma once

#include <cuda_fp8.h>

#include "call.cuh"

namespace oracle {

// Sources of values besides the ranks.
constexpr int kResidual = kMaxRanks, kGamma = kMaxRanks + 1, kExpert = kMaxRanks + 2;
constexpr int kThreads = 256;

__host__ __device__ inline uint32_t hash(int seed, int source, uint32_t index) {
  uint32_t bits = index * 0x9e3779b1u + (seed * 16 + source) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// Sixteenths below one, so that their sums are exact in bf16, in any order.
__host__ __device__ inline float value(int seed, int source, uint32_t index) {
  return (int(hash(seed, source, index) % 31) - 15) / 16.f;
}

__host__ __device__ inline float sum(int seed, int ranks, uint32_t index) {
  float total = 0;
  for (int rank = 0; rank < ranks; ++rank) total += value(seed, rank, index);
  return total;
}

// Where the scales of the FP8 output come from, if there is one.
enum class Scales { kNoFp8, kGiven, kByRow, kByGroup, kMx };

inline Scales scales_of(const Shape& shape) {
  if (shape.names("MXFP8")) return Scales::kMx;
  if (shape.names("GroupFP8")) return Scales::kByGroup;
  if (shape.names("DynamicFP8")) return Scales::kByRow;
  return shape.names("FP8") ? Scales::kGiven : Scales::kNoFp8;
}

struct Expectation {
  Operands operands;
  bool fused, has_norm_out;
  Scales scales;
  int seed, ranks, tokens, hidden, group_size;
  float eps;

  Expectation(const Call& call, int seed, int ranks)
      : operands(call.operands),
        fused(call.shape.fused()),
        has_norm_out(!call.shape.names("Quant") || call.shape.names("NormOut")),
        scales(scales_of(call.shape)),
        seed(seed),
        ranks(ranks),
        tokens(call.shape.tokens),
        hidden(call.shape.hidden),
        group_size(call.group_size),
        eps(call.eps) {}

  // The call's own scale for an element, in the layouts of docs/fused.md.
  __host__ __device__ float scale_at(uint32_t index) const {
    const uint32_t t = index / hidden;
    if (scales == Scales::kGiven) return *operands.scale;
    if (scales == Scales::kByRow) return reinterpret_cast<const float*>(operands.scale_out)[t];
    const uint32_t k = index % hidden / (scales == Scales::kMx ? 32 : group_size);
    const uint32_t tiles_across = (hidden / 32 + 3) / 4;
    const uint32_t word = scales == Scales::kMx
                              ? (t / 128 * tiles_across + k / 4) * 128 + t % 32 * 4 + t % 128 / 32
                              : k / 4 * ((tokens + 3) / 4 * 4) + t;
    return ldexpf(1, int(operands.scale_out[4 * word + k % 4]) - 127);
  }

  __host__ __device__ float residual_out(uint32_t index) const {
    return sum(seed, ranks, index) + value(seed, kResidual, index);
  }

  // `squares` is the sum of squares of the row's residual_out. A NaN meets nothing.
  __host__ __device__ bool met_at(uint32_t index, float squares) const {
    if (!fused) return float(operands.output[index]) == sum(seed, ranks, index);
    const float z = residual_out(index);
    if (float(operands.residual_out[index]) != z) return false;
    const float y = z / sqrtf(squares / hidden + eps) * value(seed, kGamma, index % hidden);
    if (has_norm_out && !(fabsf(float(operands.norm_out[index]) - y) <= fabsf(y) / 128)) {
      return false;
    }
    if (scales == Scales::kNoFp8) return true;
    // Half a step of e4m3, normal or subnormal, and the rounding of y before it.
    const float code = float(reinterpret_cast<const __nv_fp8_e4m3*>(operands.quant_out)[index]);
    const float scaled = y / scale_at(index);
    return fabsf(code - scaled) <= fabsf(scaled) * (1.f / 16 + 1.f / 128) + 1.f / 1024;
  }
};

static __global__ void fill(Operands operands, int seed, int rank, uint32_t elements) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= elements) return;
  operands.input[index] = value(seed, rank, index);
  operands.residual[index] = value(seed, kResidual, index);
  operands.gamma[index] = value(seed, kGamma, index);
}

// One block a token.
static __global__ void count_wrong(Expectation expected, unsigned* wrong) {
  __shared__ float squares;
  const uint32_t row = blockIdx.x * expected.hidden, end = row + expected.hidden;
  if (threadIdx.x == 0) squares = 0;
  __syncthreads();
  float own = 0;
  for (uint32_t index = row + threadIdx.x; index < end; index += kThreads) {
    const float z = expected.residual_out(index);
    own += z * z;
  }
  atomicAdd(&squares, own);
  __syncthreads();
  for (uint32_t index = row + threadIdx.x; index < end; index += kThreads) {
    if (!expected.met_at(index, squares)) atomicAdd(wrong, 1);
  }
}

inline void generate(const Job& job, const Operands& operands, int seed, size_t elements) {
  const unsigned blocks = (elements + kThreads - 1) / kThreads;
  fill<<<blocks, kThreads, 0, job.stream>>>(operands, seed, job.rank, elements);
  check(cudaGetLastError());
}

// Wrong elements on all ranks. The operands of calls[i] were generated from seed i. Collective.
inline unsigned wrong_in(const Job& job, const std::vector<Call>& calls, bool in_place) {
  static unsigned* const counter = allocate<unsigned>(1);
  check(cudaMemset(counter, 0, sizeof *counter));
  for (int seed = 0; seed < int(calls.size()); ++seed) {
    const Call& call = calls[seed];
    Expectation expected(call, seed, job.ranks);
    if (in_place) expected.operands.output = call.operands.input;
    count_wrong<<<call.shape.tokens, kThreads, 0, job.stream>>>(expected, counter);
    check(cudaGetLastError());
  }
  unsigned wrong;
  check(cudaMemcpy(&wrong, counter, sizeof wrong, cudaMemcpyDeviceToHost));
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
  return wrong;
}

}  // namespace oracle
