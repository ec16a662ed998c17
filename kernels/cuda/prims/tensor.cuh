// The caller's memory, seen as vectors, at any element-aligned address and of any length.
#pragma once

#include "prims/transform.cuh"

namespace symheap {

SYMHEAP_DEVICE bool is_vector_aligned(const void* address) {
  return reinterpret_cast<u64>(address) % sizeof(Vec) == 0;
}

// Whether 16-byte accesses can move all of these `bytes`.
SYMHEAP_DEVICE bool is_whole_vectors(const void* start, u64 bytes) {
  return (reinterpret_cast<u64>(start) | bytes) % sizeof(Vec) == 0;
}

// The first `bytes` of a vector, an element at a time; the rest is zero.
template <class T>
SYMHEAP_DEVICE Vec load_partial(const void* from, u32 bytes) {
  using Bits = typename Element<T>::Bits;
  Vec v = {};
#pragma unroll
  for (u32 at = 0; at < sizeof(Vec); at += sizeof(Bits)) {
    if (at < bytes) {
      v.word[at / 4] |= u32(load_scalar<Bits>(static_cast<const char*>(from) + at)) << at % 4 * 8;
    }
  }
  return v;
}

template <class T>
SYMHEAP_DEVICE void store_partial(void* to, const Vec& v, u32 bytes) {
  using Bits = typename Element<T>::Bits;
#pragma unroll
  for (u32 at = 0; at < sizeof(Vec); at += sizeof(Bits)) {
    if (at < bytes) store_scalar(static_cast<char*>(to) + at, Bits(v.word[at / 4] >> at % 4 * 8));
  }
}

// One block's span of a tensor. The last vector may be partial.
template <class T>
class Tensor {
 public:
  SYMHEAP_DEVICE Tensor(char* start, u32 bytes)
      : start_(start), bytes_(bytes), fast_(is_vector_aligned(start) ? bytes / sizeof(Vec) : 0) {}

  SYMHEAP_DEVICE Vec load(u32 i) const {
    return i < fast_ ? load_vec(at(i)) : load_partial<T>(at(i), bytes_ - i * sizeof(Vec));
  }

  SYMHEAP_DEVICE void store(u32 i, const Vec& v) const {
    if (i < fast_) {
      store_vec(at(i), v);
    } else {
      store_partial<T>(at(i), v, bytes_ - i * sizeof(Vec));
    }
  }

  // Feeds `range` to `sink`.
  template <u32 kLoads = kLoadsInFlight, class Sink>
  SYMHEAP_DEVICE void send(Range range, const Sink& sink) const {
    transform(fast_part(range), read_from<kLoads>(reinterpret_cast<Vec*>(start_)), sink);
    for_slow_part(range, [&](u32 i) { sink(i, load(i)); });
  }

  // Fills `range` from `source`. What `kIsStreamed` does not push other data out of L2.
  template <bool kIsStreamed = false, class Source>
  SYMHEAP_DEVICE void receive(Range range, const Source& source) const {
    transform(fast_part(range), source, [to = reinterpret_cast<Vec*>(start_)](u32 i, const Vec& v) {
      kIsStreamed ? stream_vec(to + i, v) : store_vec(to + i, v);
    });
    for_slow_part(range, [&](u32 i) { store(i, source.finish(i, source.fetch(i))); });
  }

 private:
  SYMHEAP_DEVICE Range fast_part(Range range) const {
    return {range.begin, least(range.end, fast_)};
  }

  // A loop of its own, so that it takes no registers from the 16-byte one. Each vector goes to the
  // thread that `transform` would give it.
  template <class Visit>
  SYMHEAP_DEVICE void for_slow_part(Range range, Visit visit) const {
    if (range.end <= fast_) return;
#pragma unroll 1
    for (u32 i = range.begin + threadIdx.x; i < range.end; i += blockDim.x) {
      if (i >= fast_) visit(i);
    }
  }

  SYMHEAP_DEVICE char* at(u32 i) const { return start_ + u64(i) * sizeof(Vec); }

  char* start_;
  u32 bytes_;
  u32 fast_;  // vectors that one 16-byte access can move
};

}  // namespace symheap
