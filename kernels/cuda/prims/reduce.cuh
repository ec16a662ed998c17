// Reductions as a policy. A protocol's element type `T` can be `Reduce<Op, E>`, and `Sum<T>` is
// then that reduction's accumulator. A bare float type stands for its sum.
//
// 16-bit floats accumulate in f32 and are rounded once. Integers wrap.
#pragma once

#include "prims/element.cuh"

namespace symheap {

// ---- Element types, beside those of arch/arch.cuh

struct F64 {};
template <class Scalar>
struct Integer {};

// Partial vectors move by words at most, so a 64-bit element takes two accesses.
template <>
struct Element<F64> : Element<F32> {};
template <class Scalar>
struct Element<Integer<Scalar>> {
  using Bits = u32;
};
template <>
struct Element<Integer<signed char>> : Element<Byte> {};
template <>
struct Element<Integer<u8>> : Element<Byte> {};

// Every bit pattern of these is a value. So is every low half of a double.
template <>
constexpr bool kHasSentinel<F64> = false;
template <class Scalar>
constexpr bool kHasSentinel<Integer<Scalar>> = false;

// A vector's elements, each in the type in which it accumulates.
template <class E>
struct Lanes : Sum<E> {
  using Value = float;
  static constexpr bool kIsFloat = true;

  static SYMHEAP_DEVICE Lanes of(const Vec& v) { return {Sum<E>::of(v)}; }
};

template <>
struct Lanes<F64> {
  using Value = double;
  static constexpr bool kIsFloat = true;
  static constexpr u32 kLanes = 2;

  double lane[kLanes];

  static SYMHEAP_DEVICE Lanes of(const Vec& v) {
    const auto at = [&](u32 w) {
      return __longlong_as_double(u64(v.word[w + 1]) << 32 | v.word[w]);
    };
    return {{at(0), at(2)}};
  }

  // A NaN comes out canonical, as in the other types.
  SYMHEAP_DEVICE Vec rounded() const {
    const auto bits = [](double x) { return x != x ? ~u64(0) >> 1 : u64(__double_as_longlong(x)); };
    const u64 first = bits(lane[0]), second = bits(lane[1]);
    return {u32(first), u32(first >> 32), u32(second), u32(second >> 32)};
  }
};

template <class Scalar>
struct Lanes<Integer<Scalar>> {
  using Value = Scalar;
  static constexpr bool kIsFloat = false;
  static constexpr u32 kLanes = sizeof(Vec) / sizeof(Scalar), kBits = 8 * sizeof(Scalar);

  Scalar lane[kLanes];

  static SYMHEAP_DEVICE Lanes of(const Vec& v) {
    Lanes lanes;
#pragma unroll
    for (u32 i = 0; i < kLanes; ++i) {
      const u32 w = i * kBits / 32;
      lanes.lane[i] = kBits == 64 ? Scalar(u64(v.word[w | 1]) << 32 | v.word[w])
                                  : Scalar(v.word[w] >> i * kBits % 32);
    }
    return lanes;
  }

  SYMHEAP_DEVICE Vec rounded() const {
    Vec v = {};
#pragma unroll
    for (u32 i = 0; i < kLanes; ++i) {
      const u32 w = i * kBits / 32;
      v.word[w] |= (kBits == 8 ? u8(lane[i]) : u32(lane[i])) << i * kBits % 32;
      if (kBits == 64) v.word[w | 1] = u32(u64(lane[i]) >> 32);
    }
    return v;
  }
};

// ---- Operations: `identity<V>()` and `combine(a, b)`

// The type in which a value's arithmetic is defined for all operands.
SYMHEAP_DEVICE float wrapping(float value) { return value; }
SYMHEAP_DEVICE double wrapping(double value) { return value; }
template <class Scalar>
SYMHEAP_DEVICE auto wrapping(Scalar value) {
  if constexpr (sizeof(Scalar) == 8) {
    return u64(value);
  } else {
    return u32(value);
  }
}

template <class V>
constexpr bool kHasFractions = V(1) / V(2) != V(0);

// The end of a type's range: infinity, where it has one.
template <class V>
SYMHEAP_DEVICE V extreme(bool is_highest) {
  if constexpr (kHasFractions<V>) {
    return __uint_as_float(is_highest ? 0x7f800000 : 0xff800000);
  } else {
    const u64 lowest = V(-1) < V(1) ? u64(1) << (8 * sizeof(V) - 1) : 0;
    return V(is_highest ? ~lowest : lowest);
  }
}

struct Plus {
  template <class V>
  static SYMHEAP_DEVICE V identity() {
    return V(-0.0f);
  }
  template <class V>
  static SYMHEAP_DEVICE V combine(V a, V b) {
    return V(wrapping(a) + wrapping(b));
  }
};

struct Times {
  template <class V>
  static SYMHEAP_DEVICE V identity() {
    return 1;
  }
  template <class V>
  static SYMHEAP_DEVICE V combine(V a, V b) {
    return V(wrapping(a) * wrapping(b));
  }
};

// A NaN wins, and -0 is below +0.
template <bool kIsLeast>
struct Extremum {
  template <class V>
  static SYMHEAP_DEVICE V identity() {
    return extreme<V>(kIsLeast);
  }
  template <class V>
  static SYMHEAP_DEVICE V combine(V a, V b) {
    bool keeps_first = kIsLeast ? a < b : a > b;
    if constexpr (kHasFractions<V>)
      keeps_first |= a != a || (a == b && __float_as_uint(float(a)) >> 31 == kIsLeast);
    return keeps_first ? a : b;
  }
};

// Over `kDomains` of `kRanks` each. Floats are divided before they are rounded to go on, so that
// no partial sum overflows a 16-bit type. Integers are divided once, when the sum is whole.
template <u32 kDomains>
struct Average : Plus {};

// ---- The policy

template <class Op, class E>
struct Reduce {};

template <class Op, class E>
struct Element<Reduce<Op, E>> {
  using Bits = typename Element<E>::Bits;
};
template <class Op, class E>
constexpr bool kHasSentinel<Reduce<Op, E>> = kHasSentinel<E>;
template <class Op, class E>
constexpr bool kAddsPacked<Reduce<Op, E>> = false;

template <u32 kDivisor, class E>
SYMHEAP_DEVICE Vec divided(Lanes<E> lanes) {
  // The promoted type, since the divisor may not fit in a byte.
#pragma unroll
  for (auto& value : lanes.lane) value = value / decltype(+value)(kDivisor);
  return lanes.rounded();
}

// What a domain's accumulator is divided by.
template <class Op, class E>
constexpr u32 kDomainDivisor = 1;
template <u32 kDomains, class E>
constexpr u32 kDomainDivisor<Average<kDomains>, E> =
    Lanes<E>::kIsFloat || kDomains == 1 ? SYMHEAP_RANKS : 1;

template <class Op, class E>
struct Sum<Reduce<Op, E>> {
  Lanes<E> lanes;

  static SYMHEAP_DEVICE Sum of(const Vec& first) { return {Lanes<E>::of(first)}; }

  static SYMHEAP_DEVICE Sum identity() {
    Sum sum;
#pragma unroll
    for (auto& value : sum.lanes.lane) value = Op::template identity<typename Lanes<E>::Value>();
    return sum;
  }

  SYMHEAP_DEVICE void add(const Vec& term) {
    const Lanes<E> wide = Lanes<E>::of(term);
#pragma unroll
    for (u32 i = 0; i < Lanes<E>::kLanes; ++i)
      lanes.lane[i] = Op::combine(lanes.lane[i], wide.lane[i]);
  }

  SYMHEAP_DEVICE Vec rounded() const { return divided<kDomainDivisor<Op, E>>(lanes); }
};

// An extreme is one of its terms, so 16-bit floats are compared in pairs, as they lie.
template <bool kIsLeast, class E>
struct PackedExtremum {
  using Self = Sum<Reduce<Extremum<kIsLeast>, E>>;

  Vec pairs;

  static SYMHEAP_DEVICE Self of(const Vec& first) { return {{first}}; }

  static SYMHEAP_DEVICE Self identity() {
    const u32 pair = narrow_pair(E{}, extreme<float>(kIsLeast), extreme<float>(kIsLeast));
    return of({pair, pair, pair, pair});
  }

  SYMHEAP_DEVICE void add(const Vec& term) {
#pragma unroll
    for (u32 w = 0; w < 4; ++w)
      pairs.word[w] = extreme_pairs<kIsLeast>(E{}, pairs.word[w], term.word[w]);
  }

  // A NaN that was compared with nothing (one rank) must come out canonical too.
  SYMHEAP_DEVICE Vec rounded() const {
    PackedExtremum twice = *this;
    twice.add(pairs);
    return twice.pairs;
  }
};

template <bool kIsLeast>
struct Sum<Reduce<Extremum<kIsLeast>, Bf16>> : PackedExtremum<kIsLeast, Bf16> {};
template <bool kIsLeast>
struct Sum<Reduce<Extremum<kIsLeast>, F16>> : PackedExtremum<kIsLeast, F16> {};

template <u32 kDomains, class E>
struct OnRail<Reduce<Average<kDomains>, E>> {
  using Type = Reduce<Plus, E>;

  static SYMHEAP_DEVICE Vec entering(const Vec& v) {
    return Lanes<E>::kIsFloat ? divided<kDomains>(Lanes<E>::of(v)) : v;
  }
  static SYMHEAP_DEVICE Vec leaving(const Vec& v) {
    return Lanes<E>::kIsFloat ? v : divided<kDomains * SYMHEAP_RANKS>(Lanes<E>::of(v));
  }
};

}  // namespace symheap
