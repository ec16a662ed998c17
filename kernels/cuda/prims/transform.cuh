// The one data loop: a block streams vectors from a source into a sink.
//
// A source has `fetch(i)`, which only issues loads, and `finish(fetched)`, which uses them; so a
// thread keeps `kBatch` fetches in flight. A sink is called with `(i, vector)`.
#pragma once

#include "prims/element.cuh"

namespace symheap {

// Enough to cover memory latency from one block an SM, and few enough for 64 registers.
constexpr u32 kLoadsInFlight = 8;

template <class T>
SYMHEAP_DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

// Vector indices, counted from the start of a block's span.
struct Range {
  u32 begin, end;

  // The `index`th run of `length` vectors, cut off at the end.
  SYMHEAP_DEVICE Range part(u32 index, u32 length) const {
    const u32 first = least(begin + index * length, end);
    return {first, least(first + length, end)};
  }
  SYMHEAP_DEVICE bool holds(u32 i) const { return begin <= i && i < end; }
  SYMHEAP_DEVICE u32 size() const { return end - begin; }
};

template <class Source, class Sink>
SYMHEAP_DEVICE void transform(Range range, const Source& source, const Sink& sink) {
  constexpr u32 kBatch = Source::kBatch;
  const u32 stride = blockDim.x;
#pragma unroll 1
  for (u32 first = range.begin + threadIdx.x; first < range.end; first += kBatch * stride) {
    decltype(source.fetch(0)) fetched[kBatch];
#pragma unroll
    for (u32 k = 0; k < kBatch; ++k) {
      if (first + k * stride < range.end) fetched[k] = source.fetch(first + k * stride);
    }
#pragma unroll
    for (u32 k = 0; k < kBatch; ++k) {
      if (first + k * stride < range.end) sink(first + k * stride, source.finish(fetched[k]));
    }
  }
}

// A source that takes one load a vector.
template <class Load>
struct Loaded {
  static constexpr u32 kBatch = kLoadsInFlight;
  Load load;
  SYMHEAP_DEVICE Vec fetch(u32 i) const { return load(i); }
  SYMHEAP_DEVICE Vec finish(const Vec& v) const { return v; }
};

template <class Load>
SYMHEAP_DEVICE Loaded<Load> loaded(Load load) {
  return {load};
}

SYMHEAP_DEVICE auto read_from(const Vec* from) {
  return loaded([=](u32 i) { return load_vec(from + i); });
}

SYMHEAP_DEVICE auto write_to(Vec* to) {
  return [=](u32 i, const Vec& v) { store_vec(to + i, v); };
}

// A source that adds `load(0, i)`, `load(1, i)`, ... in that order, in f32, and rounds once.
template <class T, u32 kTerms, class Load>
struct Summed {
  // Terms that do not fit in registers are added while fetching, a group at a time.
  static constexpr u32 kHeld = (kTerms - 1) % kLoadsInFlight + 1;
  static constexpr u32 kEarly = kTerms - kHeld;
  static constexpr u32 kBatch = kEarly > 0 ? 1 : kLoadsInFlight / kTerms;

  struct Fetched {
    Sum<T> early;
    Vec held[kHeld];
  };

  Load load;

  SYMHEAP_DEVICE Fetched fetch(u32 i) const {
    Fetched fetched;
    if constexpr (kEarly > 0) {
      fetched.early = Sum<T>::negative_zero();
#pragma unroll 1
      for (u32 first = 0; first < kEarly; first += kLoadsInFlight) {
        Vec group[kLoadsInFlight];
#pragma unroll
        for (u32 k = 0; k < kLoadsInFlight; ++k) group[k] = load(first + k, i);
#pragma unroll
        for (u32 k = 0; k < kLoadsInFlight; ++k) fetched.early.add(group[k]);
      }
    }
#pragma unroll
    for (u32 k = 0; k < kHeld; ++k) fetched.held[k] = load(kEarly + k, i);
    return fetched;
  }

  SYMHEAP_DEVICE Vec finish(const Fetched& fetched) const {
    Sum<T> sum = kEarly > 0 ? fetched.early : Sum<T>::of(fetched.held[0]);
#pragma unroll
    for (u32 k = kEarly > 0 ? 0 : 1; k < kHeld; ++k) sum.add(fetched.held[k]);
    return sum.rounded();
  }
};

template <class T, u32 kTerms, class Load>
SYMHEAP_DEVICE Summed<T, kTerms, Load> summed(Load load) {
  return {load};
}

}  // namespace symheap
