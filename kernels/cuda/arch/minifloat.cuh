// The 8-bit and 4-bit floats, and their conversion on machines without an instruction for it.
#pragma once

namespace symheap {

struct E4m3 {
  static constexpr u32 kBits = 8;
  static constexpr float kLargest = 448;
};

struct E2m1 {
  static constexpr u32 kBits = 4;
};

// As the instruction does, it gives a NaN every bit but the sign.
SYMHEAP_DEVICE u32 narrow_e4m3_in_software(float value) {
  constexpr u32 kFractionBits = 3, kLeastExponent = 121;
  const float magnitude = __uint_as_float(__float_as_uint(value) & 0x7fffffff);
  const float held = magnitude < E4m3::kLargest ? magnitude : E4m3::kLargest;
  const u32 own = __float_as_uint(held) >> 23,
            exponent = own > kLeastExponent ? own : kLeastExponent;
  // Floats next to `rounder` are as far apart as codes at this exponent, so the addition rounds.
  const u32 rounder = (exponent + 23 - kFractionBits) << 23;
  const u32 steps = __float_as_uint(held + __uint_as_float(rounder)) - rounder;
  const u32 code = steps + ((exponent - kLeastExponent) << kFractionBits);
  return value != value ? 0x7f : code | __float_as_uint(value) >> 31 << 7;
}

// The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of x is the least of 2x, x + 2,
// x / 2 + 4 and 7, rounded. That takes eight instructions a value, and gives a NaN 7.
template <u32 kCount>
SYMHEAP_DEVICE u32 narrow_e2m1_in_software(const float (&values)[kCount]) {
  // Floats next to this are 1 apart, so adding it rounds.
  constexpr float kRounder = 0x1p23f;
  u32 magnitudes = 0, top_bits = 0;
#pragma unroll
  for (u32 i = kCount; i-- > 0;) {
    const float x = fabsf(values[i]);
    // As integers, three compare in one instruction.
    const auto lesser = [](u32 a, float b) {
      return a < __float_as_uint(b) ? a : __float_as_uint(b);
    };
    const u32 high = lesser(__float_as_uint(kRounder + 7), __fmaf_rn(x, 0.5f, kRounder + 4));
    const u32 code = lesser(lesser(high, __fmaf_rn(x, 2, kRounder)), x + (kRounder + 2));
    magnitudes = 16 * magnitudes + (code - __float_as_uint(kRounder));
    top_bits = __funnelshift_l(__float_as_uint(values[i]), top_bits, 4);
  }
  return magnitudes | (top_bits & 0x88888888);
}

SYMHEAP_DEVICE float widen_e4m3(u32 code) {
  // The product re-biases the exponent, and normalises a subnormal. A NaN has no sign.
  const u32 bits = u32(int(code << 24) >> 4) & 0x87f00000;
  return code == 0x7f ? __uint_as_float(0x7fffffff) : __uint_as_float(bits) * 0x1p120f;
}

}  // namespace symheap
