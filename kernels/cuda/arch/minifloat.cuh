// The 8-bit and 4-bit floats, and their conversion on machines without an instruction for it.
#pragma once

namespace symheap {

struct E4m3 {
  static constexpr u32 kBits = 8, kFractionBits = 3, kBias = 7;
  static constexpr float kLargest = 448;
};

struct E2m1 {
  static constexpr u32 kBits = 4, kFractionBits = 1, kBias = 1;
  static constexpr float kLargest = 6;
};

// As the instructions do, it gives a NaN every bit but the sign: in E2m1 that is 6.
template <class F>
SYMHEAP_DEVICE u32 narrow_in_software(float value) {
  constexpr u32 kSign = 1 << (F::kBits - 1), kLeastExponent = 128 - F::kBias;
  const float magnitude = __uint_as_float(__float_as_uint(value) & 0x7fffffff);
  const float held = magnitude < F::kLargest ? magnitude : F::kLargest;
  const u32 own = __float_as_uint(held) >> 23,
            exponent = own > kLeastExponent ? own : kLeastExponent;
  // Floats next to `rounder` are as far apart as codes at this exponent, so the addition rounds.
  const u32 rounder = (exponent + 23 - F::kFractionBits) << 23;
  const u32 steps = __float_as_uint(held + __uint_as_float(rounder)) - rounder;
  const u32 code = steps + ((exponent - kLeastExponent) << F::kFractionBits);
  return value != value ? kSign - 1 : code | (__float_as_uint(value) >> 31) * kSign;
}

template <class F>
SYMHEAP_DEVICE u32 narrow_pair_in_software(float low, float high) {
  return narrow_in_software<F>(low) | narrow_in_software<F>(high) << F::kBits;
}

// Of a code without a sign.
SYMHEAP_DEVICE float widen_e4m3(u32 code) {
  // The product re-biases the exponent, and normalises a subnormal.
  return code == 0x7f ? __uint_as_float(0x7fffffff) : __uint_as_float(code << 20) * 0x1p120f;
}

}  // namespace symheap
