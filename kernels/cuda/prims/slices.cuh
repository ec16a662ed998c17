// Reading and writing operands that have a slice for each member.
#pragma once

#include "prims/batch.cuh"

namespace symheap {

// A source: the slices of all members, one after another.
template <class T>
SYMHEAP_DEVICE auto from_input(const Slices& slices) {
  return loaded<4>([&slices, length = slices.vectors()](u32 n) {
    return slices.of_member<T>(slices.segment.input, n / length).load(n % length);
  });
}

// A sink for the slices of all members, one after another.
SYMHEAP_DEVICE auto to_output(const Slices& slices) {
  return [&slices, length = slices.vectors()](u32 n, const Vec& v) {
    slices.of_member<Byte>(slices.segment.output, n / length).store(n % length, v);
  };
}

// For whole, aligned vectors: a thread takes one from each slice.
template <class Target>
SYMHEAP_DEVICE void push_aligned(const Slices& slices, Target target) {
  constexpr u32 kPeers = least(kRanks, kLoadsInFlight), kDepth = kLoadsInFlight / kPeers;
  const char* const input = slices.segment.input + slices.extent.first_byte;
  const u32 length = slices.vectors();
#pragma unroll 1
  for (u32 first = threadIdx.x; first < length; first += kDepth * blockDim.x) {
#pragma unroll 1
    for (u32 peers = 0; peers < kRanks; peers += kPeers) {
      const auto for_each = [&](auto visit) {
#pragma unroll
        for (u32 k = 0; k < kDepth * kPeers; ++k) {
          const u32 peer = peers + k % kPeers, i = first + k / kPeers * blockDim.x;
          if (peer < kRanks && i < length) visit(k, peer, i);
        }
      };
      Vec fetched[kDepth * kPeers] = {};
      for_each([&](u32 k, u32 peer, u32 i) {
        fetched[k] = load_vec(input + peer * slices.segment.bytes + i * sizeof(Vec));
      });
      for_each([&](u32 k, u32 peer, u32 i) { store_vec(target(peer, i), fetched[k]); });
    }
  }
}

// Within one domain: stores vector `i` of the input's slice for `peer` to `target(peer, i)`.
template <class T, class Target>
SYMHEAP_DEVICE void push_slices(const Slices& slices, Target target) {
  if (slices.is_aligned(slices.segment.input)) return push_aligned(slices, target);
  const u32 length = slices.vectors();
  transform({0, kRanks * length}, from_input<T>(slices),
            [&](u32 n, const Vec& v) { store_vec(target(n / length, n % length), v); });
}

}  // namespace symheap
