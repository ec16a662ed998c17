// The arithmetic of residual and RMSNorm, which both ways to walk the rows share.
//
// A row's statistic is combined over the lanes of each piece, and then over the pieces, in an order
// that the row's length alone fixes. So its bits depend on neither the batch nor the grid.
#pragma once

#include "epilogue/quantize.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
constexpr u32 kMaxRunPieces = 512;

enum Statistic : u32 { kSquares, kLargest, kStatistics };

// An epilogue's shared memory.
struct RunStatistics {
  float of_piece[kStatistics][kMaxRunPieces];
  float of_row[kStatistics][kMaxRunPieces];
};

// A source whose fetches would take too many registers waits until its sums are wanted.
template <class Source>
struct Deferred {
  struct Nothing {};
  const Source& source;

  SYMHEAP_DEVICE auto fetch(Place at) const {
    if constexpr (Source::kBatch >= 4) {
      return source.fetch(at);
    } else {
      return Nothing{};
    }
  }
  SYMHEAP_DEVICE Vec finish(Place at, Nothing) const { return source.finish(at, source.fetch(at)); }
  template <class Fetched>
  SYMHEAP_DEVICE Vec finish(Place at, const Fetched& fetched) const {
    return source.finish(at, fetched);
  }
};

template <class Access>
struct ResidualNorm {
  using Values = Sum<typename Access::Type>;

  const Access access;

  // Without one it is -0, which changes no sum.
  SYMHEAP_DEVICE Vec load_residual(Place at) const {
    constexpr u32 kZeros = Values::kPerWord == 1 ? 0x80000000 : 0x80008000;
    const char* const residual = access.args.residual;
    return residual ? access.load(residual, at) : Vec{kZeros, kZeros, kZeros, kZeros};
  }

  // z
  static SYMHEAP_DEVICE Vec add(const Vec& sum, const Vec& residual) {
    return add_rounded<typename Access::Type>(sum, residual);
  }

  SYMHEAP_DEVICE void store_residual(Place at, const Vec& z) const {
    if (at.exists) access.store(access.args.residual_out, at, z);
  }

  static SYMHEAP_DEVICE float squares(const Vec& z) {
    const Values wide = Values::of(z);
    float sum = 0;
#pragma unroll
    for (u32 i = 0; i < Values::kLanes; ++i) sum = __fmaf_rn(wide.lane[i], wide.lane[i], sum);
    return sum;
  }

  SYMHEAP_DEVICE float inverse_root(float row_squares) const {
    return __frsqrt_rn(__fmaf_rn(row_squares, access.args.hidden_reciprocal, access.args.eps));
  }

  SYMHEAP_DEVICE Values weights(const Vec& gamma) const {
    Values wide = Values::of(gamma);
#pragma unroll
    for (u32 i = 0; i < Values::kLanes; ++i) wide.lane[i] += access.args.weight_bias;
    return wide;
  }

  // The rounded y.
  SYMHEAP_DEVICE Vec normalized(Place at, const Vec& z, const Values& weights,
                                float inverse_root) const {
    Values y = Values::of(z);
#pragma unroll
    for (u32 i = 0; i < Values::kLanes; ++i) y.lane[i] = y.lane[i] * inverse_root * weights.lane[i];
    return access.only_existing(at, y.rounded());
  }

  SYMHEAP_DEVICE void store_norm(Place at, const Vec& y) const {
    if (at.exists && access.args.norm_out) access.store(access.args.norm_out, at, y);
  }

  static SYMHEAP_DEVICE float largest(Place at, const Vec& y) {
    return at.exists ? largest_magnitude<typename Access::Type>(y) : 0;
  }
};

}  // namespace symheap
