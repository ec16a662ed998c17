// Reductions over the lanes of a warp. Neighbours combine first, then pairs of them, and so on.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

struct Add {
  SYMHEAP_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct LargerMagnitude {
  SYMHEAP_DEVICE float operator()(float a, float b) const { return larger_magnitude(a, b); }
};

// Combines the values of each run of `lanes` lanes, a power of two, and gives all of them the
// result.
template <class Combine>
SYMHEAP_DEVICE float across_lanes(float value, u32 lanes, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// The same for `kCount` values at once, a power of two; lane k of a run gets the result for value
// k. At each step a lane hands half of its values to its partner, so four take 6 shuffles, not 20.
template <u32 kCount, u32 kLanes = kWarpLanes, u32 kDistance = 1, class Combine>
SYMHEAP_DEVICE float each_across_lanes(const float* values, Combine combine) {
  if constexpr (kDistance == kLanes) {
    return values[0];
  } else {
    constexpr u32 kLeft = (kCount + 1) / 2;
    const bool keeps_odd = (threadIdx.x & kDistance) != 0;
    float left[kLeft];
#pragma unroll
    for (u32 k = 0; k < kLeft; ++k) {
      const float even = values[2 * k], odd = values[(2 * k + 1) % kCount];
      left[k] =
          combine(keeps_odd ? odd : even, __shfl_xor_sync(~0u, keeps_odd ? even : odd, kDistance));
    }
    return each_across_lanes<kLeft, kLanes, 2 * kDistance>(left, combine);
  }
}

}  // namespace symheap
