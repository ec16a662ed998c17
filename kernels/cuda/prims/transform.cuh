// The one data loop: a block streams vectors from a source into a sink.
//
// A source has `fetch(i)`, which only issues loads, and `finish(i, fetched)`, which uses them; so a
// thread keeps `kBatch` fetches in flight. A sink is called with `(i, vector)`.
//
// The loads are plain. Prefetching into L1 or L2, streaming cache hints for them and 256-byte L2
// loads gain little on a shared H200, or lose elsewhere.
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

// One thread's batch: `first`, `first + stride` and so on, below `end`.
template <class Source, class Sink>
SYMHEAP_DEVICE void transform_batch(u32 first, u32 stride, u32 end, const Source& source,
                                    const Sink& sink) {
  decltype(source.fetch(0)) fetched[Source::kBatch] = {};
#pragma unroll
  for (u32 k = 0; k < Source::kBatch; ++k) {
    if (first + k * stride < end) fetched[k] = source.fetch(first + k * stride);
  }
#pragma unroll
  for (u32 k = 0; k < Source::kBatch; ++k) {
    const u32 i = first + k * stride;
    if (i < end) sink(i, source.finish(i, fetched[k]));
  }
}

template <class Source, class Sink>
SYMHEAP_DEVICE void transform(Range range, const Source& source, const Sink& sink) {
  const u32 stride = blockDim.x;
#pragma unroll 1
  for (u32 first = range.begin + threadIdx.x; first < range.end; first += Source::kBatch * stride)
    transform_batch(first, stride, range.end, source, sink);
}

// A source that takes one load a vector.
template <class Load, u32 kLoads>
struct Loaded {
  static constexpr u32 kBatch = kLoads;
  Load load;
  SYMHEAP_DEVICE Vec fetch(u32 i) const { return load(i); }
  SYMHEAP_DEVICE Vec finish(u32, const Vec& v) const { return v; }
};

template <u32 kLoads = kLoadsInFlight, class Load>
SYMHEAP_DEVICE Loaded<Load, kLoads> loaded(Load load) {
  return {load};
}

template <u32 kLoads = kLoadsInFlight>
SYMHEAP_DEVICE auto read_from(const Vec* from) {
  return loaded<kLoads>([=](u32 i) { return load_vec(from + i); });
}

SYMHEAP_DEVICE auto write_to(Vec* to) {
  return [=](u32 i, const Vec& v) { store_vec(to + i, v); };
}

}  // namespace symheap
