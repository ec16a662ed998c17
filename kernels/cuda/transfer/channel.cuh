// What the two sides of a message tell each other. transfer/transfer.cuh has the protocol.
//
// Each word is compared for equality with a value that holds its kind and a running count. It is
// written again only after its reader has answered it, so puts that overtake each other do no harm.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

// Everything here is mirrored by kernels/src/abi.rs, where the watchdog reads these words too.
constexpr u32 kTransferSlots = 2;
// The phase of every wait, beside those of prims/wait.cuh.
constexpr u32 kTransfer = 11;

// A rank has one for each member and lane. It polls the first four; the last two are its own.
struct Channel {
  u64 grant, landing;
  u64 credits[kTransferSlots], arrivals[kTransferSlots];
  u64 sent, received;
};

// The messages that a channel has carried one way, and their chunks.
struct Tally {
  u32 chunks, messages;

  static SYMHEAP_DEVICE Tally of(u64 word) { return {u32(word), u32(word >> 32)}; }
  SYMHEAP_DEVICE u64 word() const { return u64(messages) << 32 | chunks; }
};

enum Word : u32 { kGrant = 1, kArrival, kCredit };

// Two bits of kind, 21 of count, and a payload.
constexpr u32 kPayloadBits = 41;

SYMHEAP_DEVICE u64 word_of(Word kind, u32 count, u64 payload = 0) {
  return u64(kind) << 62 | u64(count & 0x1fffff) << kPayloadBits | payload;
}

SYMHEAP_DEVICE u64 payload_of(u64 word) { return word & ((u64(1) << kPayloadBits) - 1); }

// Where in its heap a receiver takes a lane's chunks: in slots, or straight in its operand.
struct Landing {
  static constexpr u64 kIsDirect = u64(1) << 40;
  static constexpr u32 kLineBytes = 8 * sizeof(Vec);

  u64 payload;

  static SYMHEAP_DEVICE Landing in_operand(u64 offset) { return {kIsDirect | offset}; }
  // Slots begin on a line, which leaves the low bits for their length: 2 to the `order` lines.
  static SYMHEAP_DEVICE Landing in_slots(u64 offset, u32 order) { return {offset | order}; }

  SYMHEAP_DEVICE bool is_direct() const { return payload >= kIsDirect; }
  SYMHEAP_DEVICE u32 slot_bytes() const { return kLineBytes << payload % 32; }

  SYMHEAP_DEVICE u64 offset_of(u32 chunk) const {
    if (is_direct()) return payload - kIsDirect;
    return payload / kLineBytes * kLineBytes + chunk % kTransferSlots * slot_bytes();
  }
};

}  // namespace symheap
