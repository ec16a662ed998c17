// Sources that add `load(0, i)`, `load(1, i)`, ... in that order, as `Sum<T>` does.
//
// `settle(terms, first, count, i)` sees each group of loaded terms before they are added. It lets
// prims/inbox.cuh wait for those that have not arrived.
#pragma once

#include "prims/transform.cuh"
#include "prims/window.cuh"

namespace symheap {

template <class T, u32 kTerms, class Load, class Settle>
struct Summed {
  static constexpr u32 kBatch = kLoadsInFlight / kTerms;

  struct Terms {
    Vec term[kTerms];
  };

  Load load;
  Settle settle;

  SYMHEAP_DEVICE Terms fetch(u32 i) const {
    Terms terms;
#pragma unroll
    for (u32 k = 0; k < kTerms; ++k) terms.term[k] = load(k, i);
    return terms;
  }

  SYMHEAP_DEVICE Vec finish(u32 i, Terms terms) const {
    settle(terms.term, 0, kTerms, i);
    if constexpr (kTerms == 2) return add_rounded<T>(terms.term[0], terms.term[1]);
    Sum<T> sum = Sum<T>::of(terms.term[0]);
#pragma unroll
    for (u32 k = 1; k < kTerms; ++k) sum.add(terms.term[k]);
    return sum.rounded();
  }
};

// For more terms than fit in registers: they are added while fetching, a group at a time.
template <class T, u32 kTerms, class Load, class Settle>
struct SummedInGroups {
  static constexpr u32 kBatch = 1;

  Load load;
  Settle settle;

  SYMHEAP_DEVICE Vec fetch(u32 i) const {
    Sum<T> sum = Sum<T>::identity();
#pragma unroll 1
    for (u32 first = 0; first < kTerms; first += kLoadsInFlight) {
      const u32 count = kTerms % kLoadsInFlight == 0 ? kLoadsInFlight : kTerms - first;
      Vec group[kLoadsInFlight] = {};
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) {
        if (k < count) group[k] = load(first + k, i);
      }
      settle(group, first, count, i);
#pragma unroll
      for (u32 k = 0; k < kLoadsInFlight; ++k) {
        if (k < count) sum.add(group[k]);
      }
    }
    return sum.rounded();
  }

  SYMHEAP_DEVICE Vec finish(u32, const Vec& sum) const { return sum; }
};

struct AlreadySettled {
  SYMHEAP_DEVICE void operator()(const Vec*, u32, u32, u32) const {}
};

template <class T, u32 kTerms, class Load, class Settle = AlreadySettled>
SYMHEAP_DEVICE auto summed(Load load, Settle settle = {}) {
  if constexpr (kTerms <= kLoadsInFlight) {
    return Summed<T, kTerms, Load, Settle>{load, settle};
  } else {
    return SummedInGroups<T, kTerms, Load, Settle>{load, settle};
  }
}

// Vectors are dealt to the ranks a 128-byte line at a time. This is where the `i`th of `rank`'s
// lies. Messages from all ranks are laid out so too, and a thread reaches all its terms from one
// address.
SYMHEAP_DEVICE u64 slot_index(u32 rank, u32 i) {
  return u64(i / 8 * 8 * kRanks + i % 8) + rank * 8;
}

// The same in 32 bits, which is cheaper unless `rank` is known when compiling.
SYMHEAP_DEVICE u32 dealt_index(u32 rank, u32 i) { return (i / 8 * kRanks + rank) * 8 + i % 8; }

SYMHEAP_DEVICE u32 dealt_to(u32 index) { return index / 8 % kRanks; }

// The numbers `i` of those that `rank` has among the first `vectors`.
SYMHEAP_DEVICE Range dealt_range(u32 rank, u32 vectors) {
  return {0, vectors / (8 * kRanks) * 8 + Range{0, vectors % (8 * kRanks)}.part(rank, 8).size()};
}

}  // namespace symheap
