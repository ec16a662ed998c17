// Arithmetic on vectors of elements: widen to f32, add, round once.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

template <class T>
struct Element;

template <>
struct Element<Bf16> {
  using Bits = u16;
  static SYMHEAP_DEVICE void widen(u32 word, float* to) {
    to[0] = __uint_as_float(word << 16);
    to[1] = __uint_as_float(word & 0xffff0000u);
  }
  static SYMHEAP_DEVICE u32 narrow(const float* from) {
    return narrow_pair(Bf16{}, from[0], from[1]);
  }
  static SYMHEAP_DEVICE u32 add(u32 a, u32 b) { return add_pairs(Bf16{}, a, b); }
  static SYMHEAP_DEVICE u32 larger(u32 a, u32 b) { return larger_magnitudes(Bf16{}, a, b); }
};

template <>
struct Element<F16> {
  using Bits = u16;
  static SYMHEAP_DEVICE void widen(u32 word, float* to) {
    to[0] = widen_f16(u16(word));
    to[1] = widen_f16(u16(word >> 16));
  }
  static SYMHEAP_DEVICE u32 narrow(const float* from) {
    return narrow_pair(F16{}, from[0], from[1]);
  }
  static SYMHEAP_DEVICE u32 add(u32 a, u32 b) { return add_pairs(F16{}, a, b); }
  static SYMHEAP_DEVICE u32 larger(u32 a, u32 b) { return larger_magnitudes(F16{}, a, b); }
};

template <>
struct Element<F32> {
  using Bits = u32;
  static SYMHEAP_DEVICE void widen(u32 word, float* to) { to[0] = __uint_as_float(word); }
  // A NaN that no addition touched (one rank) must come out canonical too.
  static SYMHEAP_DEVICE u32 narrow(const float* from) {
    return from[0] != from[0] ? 0x7fffffffu : __float_as_uint(from[0]);
  }
  static SYMHEAP_DEVICE u32 add(u32 a, u32 b) {
    const float sum = __uint_as_float(a) + __uint_as_float(b);
    return narrow(&sum);
  }
  static SYMHEAP_DEVICE u32 larger(u32 a, u32 b) {
    return __float_as_uint(larger_magnitude(__uint_as_float(a), __uint_as_float(b)));
  }
};

// Moved, never summed.
template <>
struct Element<Byte> {
  using Bits = u8;
};

// T, whose sums are rounded after every addition.
template <class T>
struct Stepwise {};

template <class T>
struct Element<Stepwise<T>> : Element<T> {};

template <class T>
constexpr bool kIsStepwise = false;
template <class T>
constexpr bool kIsStepwise<Stepwise<T>> = true;

// Whether a word of all ones is a NaN, which prims/sentinel.cuh can take for its own use.
template <class T>
constexpr bool kHasSentinel = true;
template <>
constexpr bool kHasSentinel<Byte> = false;

// How a rail goes on with the results of domains: the `Type` in which it adds them, and what
// happens to a vector before and after.
template <class T>
struct OnRail {
  using Type = T;

  static SYMHEAP_DEVICE const Vec& entering(const Vec& v) { return v; }
  static SYMHEAP_DEVICE const Vec& leaving(const Vec& v) { return v; }
};
template <class T>
struct OnRail<Stepwise<T>> : OnRail<T> {};

// False for the reductions of prims/reduce.cuh.
template <class T>
constexpr bool kAddsPacked = true;

template <class T>
struct Sum;

// The rounded sum of two vectors, if possible without widening them.
template <class T>
SYMHEAP_DEVICE Vec add_rounded(Vec a, const Vec& b) {
  if constexpr (kAddsPacked<T>) {
#pragma unroll
    for (u32 w = 0; w < 4; ++w) a.word[w] = Element<T>::add(a.word[w], b.word[w]);
    return a;
  } else {
    Sum<T> sum = Sum<T>::of(a);
    sum.add(b);
    return sum.rounded();
  }
}

// The f32 accumulators of one vector.
template <class T>
struct Sum {
  static constexpr u32 kPerWord = 4 / sizeof(typename Element<T>::Bits);
  static constexpr u32 kLanes = 4 * kPerWord;

  float lane[kLanes];

  // Starting from the first term, not from +0, keeps the sign of a sum of negative zeros.
  static SYMHEAP_DEVICE Sum of(const Vec& first) {
    Sum sum;
#pragma unroll
    for (u32 w = 0; w < 4; ++w) Element<T>::widen(first.word[w], sum.lane + w * kPerWord);
    return sum;
  }

  static SYMHEAP_DEVICE Sum identity() {
    Sum sum;
#pragma unroll
    for (u32 i = 0; i < kLanes; ++i) sum.lane[i] = -0.0f;
    return sum;
  }

  SYMHEAP_DEVICE void add(const Vec& term) {
    const Sum wide = of(term);
#pragma unroll
    for (u32 i = 0; i < kLanes; ++i) lane[i] += wide.lane[i];
    if constexpr (kIsStepwise<T>) *this = of(rounded());
  }

  SYMHEAP_DEVICE Vec rounded() const {
    Vec v;
#pragma unroll
    for (u32 w = 0; w < 4; ++w) v.word[w] = Element<T>::narrow(lane + w * kPerWord);
    return v;
  }
};

}  // namespace symheap
