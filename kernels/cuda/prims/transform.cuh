// The one data loop: a block streams vectors from a source into a sink.
//
// A source has `fetch(i)`, which only issues loads, and `finish(fetched)`, which uses them; so a
// thread keeps `kBatch` fetches in flight. A sink is called with `(i, vector)`.
#pragma once

#include "prims/element.cuh"

namespace symheap {

// Enough to cover memory latency from one block an SM, and few enough not to spill.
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
    decltype(source.fetch(0)) fetched[kBatch] = {};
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
  static constexpr u32 kBatch = kLoadsInFlight / kTerms;

  struct Terms {
    Vec term[kTerms];
  };

  Load load;

  SYMHEAP_DEVICE Terms fetch(u32 i) const {
    Terms terms;
#pragma unroll
    for (u32 k = 0; k < kTerms; ++k) terms.term[k] = load(k, i);
    return terms;
  }

  SYMHEAP_DEVICE Vec finish(const Terms& terms) const {
    Sum<T> sum = Sum<T>::of(terms.term[0]);
#pragma unroll
    for (u32 k = 1; k < kTerms; ++k) sum.add(terms.term[k]);
    return sum.rounded();
  }
};

// The same for more terms than fit in registers: they are added while fetching, a group at a time.
template <class T, u32 kTerms, class Load>
struct SummedInGroups {
  static constexpr u32 kBatch = 1;

  Load load;

  SYMHEAP_DEVICE Vec fetch(u32 i) const {
    Sum<T> sum = Sum<T>::negative_zero();
#pragma unroll 1
    for (u32 first = 0; first < kTerms; first += kLoadsInFlight) {
      const u32 size = kTerms % kLoadsInFlight == 0 ? kLoadsInFlight : kTerms - first;
      Vec group[kLoadsInFlight] = {};
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) {
        if (k < size) group[k] = load(first + k, i);
      }
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) {
        if (k < size) sum.add(group[k]);
      }
    }
    return sum.rounded();
  }

  SYMHEAP_DEVICE Vec finish(const Vec& sum) const { return sum; }
};

template <class T, u32 kTerms, class Load>
SYMHEAP_DEVICE auto summed(Load load) {
  if constexpr (kTerms <= kLoadsInFlight) {
    return Summed<T, kTerms, Load>{load};
  } else {
    return SummedInGroups<T, kTerms, Load>{load};
  }
}

}  // namespace symheap
