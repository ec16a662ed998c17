// The caller's tensor as the fast path's output.
#pragma once

#include "fast_path/call.cuh"

namespace symheap {

// A block's width apart.
template <u32 kCount>
struct EvenSlots {
  static constexpr u32 kVectors = kCount;
  const Extent extent;

  SYMHEAP_DEVICE explicit EvenSlots(const CallArgs& args) : extent(even_span(args, 0)) {}

  SYMHEAP_DEVICE bool fit(const CallArgs& args) const {
    return is_whole_vectors(args.output, extent.bytes) &&
           extent.bytes <= kVectors * blockDim.x * sizeof(Vec);
  }
  SYMHEAP_DEVICE u32 stride() const { return blockDim.x; }
  SYMHEAP_DEVICE u32 index(u32 k) const { return threadIdx.x + k * stride(); }
  SYMHEAP_DEVICE bool has(u32 k) const { return index(k) < extent.bytes / sizeof(Vec); }
};

template <u32 kVectors>
struct ToTensor {
  using ThreadSlots = EvenSlots<kVectors>;
  using Half = ToTensor<kVectors / 2>;
  static constexpr u32 kSharedBytes = 0;
  const CallArgs& args;
  const Round& round;
  const ThreadSlots& slots;

  SYMHEAP_DEVICE void load_ahead() {}

  SYMHEAP_DEVICE bool take(const Vec (&sums)[kVectors]) const {
    Vec* const to = reinterpret_cast<Vec*>(args.output + round.first_byte());
#pragma unroll
    for (u32 k = 0; k < kVectors; ++k) {
      if (slots.has(k)) store_vec(to + slots.index(k), sums[k]);
    }
    return true;
  }
};

}  // namespace symheap
