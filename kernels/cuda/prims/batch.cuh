// Calls that move several tensors at once: all-gather and reduce-scatter.
//
// Each tensor has a slice of one length for every rank of the group, and those lie one after
// another.
#pragma once

#include "prims/call.cuh"

namespace symheap {

// These three are mirrored by kernels/src/abi.rs.
constexpr u32 kMaxSegments = 8;

struct Segment {
  char* input;
  char* output;
  u64 offset;  // of all the slices in their window, where peers reach them
  u64 bytes;   // of one slice
  u64 first_round;
};

struct BatchArgs {
  CallArgs call;
  Segment segments[kMaxSegments];
  // The group's ranks by domain, in the order of the rail's parts, and then by place in the domain.
  const u32* members;
  u32 segment_count;
  u32 domains;
  u64 needs_entry;  // whether peers could still be using the outputs
};

// A block's span of every slice of one tensor.
struct Slices {
  const BatchArgs& args;
  const Segment& segment;
  const Extent extent;

  SYMHEAP_DEVICE u32 vectors() const { return (extent.bytes + sizeof(Vec) - 1) / sizeof(Vec); }

  // The `n`th run of `length` vectors.
  SYMHEAP_DEVICE Slices part(u32 n, u32 length) const {
    const u32 first = least<u32>(n * length * sizeof(Vec), extent.bytes);
    const u32 bytes = least<u32>(extent.bytes - first, length * sizeof(Vec));
    return {args, segment, {extent.first_byte + first, bytes}};
  }

  // Whether all slices in `memory` are whole, aligned vectors.
  SYMHEAP_DEVICE bool is_aligned(const char* memory) const {
    return is_whole_vectors(memory, segment.bytes);
  }

  // The span, within `memory` that holds one slice.
  template <class T>
  SYMHEAP_DEVICE Tensor<T> own(char* memory) const {
    return {memory + extent.first_byte, extent.bytes};
  }

  // The same within `memory` that holds all, for the `n`th of `members`.
  template <class T>
  SYMHEAP_DEVICE Tensor<T> of_member(char* memory, u32 n) const {
    return own<T>(memory + (args.domains == 1 ? n : args.members[n]) * segment.bytes);
  }

  // The span of this rank's slice, where peers reach it. Within one domain only.
  SYMHEAP_DEVICE View shared(const Window& window) const {
    return {window, segment.offset + args.call.rank * segment.bytes + extent.first_byte};
  }
};

SYMHEAP_DEVICE Extent span_of(const Segment& segment, u64 number, u64 vectors) {
  const u64 first = least(number * vectors * sizeof(Vec), segment.bytes);
  return {first, u32(least<u64>(segment.bytes - first, vectors * sizeof(Vec)))};
}

// A round takes a `number`th piece of one tensor.
struct Piece {
  const Segment& segment;
  u64 number;
};

SYMHEAP_DEVICE Piece piece_of(const BatchArgs& args, const Round& round) {
  u32 at = 0;
  while (at + 1 < args.segment_count && args.segments[at + 1].first_round <= round.index) ++at;
  return {args.segments[at], round.index - args.segments[at].first_round};
}

// For data that passes through the workspace: runs `body(round, slices)` for each round.
template <class Body>
SYMHEAP_DEVICE void run_staged_batch(const BatchArgs& args, Body body) {
  run_rounds(args.call, [&](const Round& round) {
    const auto [segment, number] = piece_of(args, round);
    const Extent extent = span_of(segment, number * gridDim.x + blockIdx.x, args.call.span);
    return body(round, Slices{args, segment, extent});
  });
}

// For data that does not, and so takes one round: visits all of this block's spans.
template <class Visit>
SYMHEAP_DEVICE void for_each_span(const BatchArgs& args, Visit visit) {
#pragma unroll 1
  for (u32 at = 0; at < args.segment_count; ++at) {
    const Segment& segment = args.segments[at];
    // Whole lines, and few: memory is faster when all blocks work near each other.
    const u32 lines = u32(least<u64>(segment.bytes / 128, 1u << 28)) / gridDim.x + 1;
#pragma unroll 1
    for (u64 number = blockIdx.x;; number += gridDim.x) {
      const Extent extent = span_of(segment, number, least(8 * lines, 4 * blockDim.x));
      if (extent.bytes == 0) break;
      visit(Slices{args, segment, extent});
    }
  }
}

}  // namespace symheap
