// How a launch's messages are cut into lanes, and those dealt to the blocks.
//
// A message's lanes depend only on its size, so both of its sides cut it alike, whatever else they
// send. The grid has at least as many blocks as a message has lanes.
//
// Messages that go the same way between two ranks form a chain. They use the same channels, so
// their lanes go to the same blocks, where each is queued until the one before it has closed.
#pragma once

#include "prims/transform.cuh"
#include "prims/wait.cuh"
#include "prims/window.cuh"
#include "transfer/channel.cuh"

namespace symheap {

// From here to `TransferArgs`, mirrored by kernels/src/abi.rs.
constexpr u32 kMaxMessages = 64;
// A few blocks keep a NIC busy, and it wants large puts.
constexpr u32 kRemoteLaneFactor = 8;
constexpr u32 kIsSend = 1u << 31, kIsRemote = 1u << 30;
// It is in the chain of the message before it.
constexpr u32 kFollows = 1u << 29;

struct Message {
  char* data;
  u64 bytes;
  u32 member;  // the other side, in the group
  u32 route;   // the three flags, and its rank in the domain or else its PE

  SYMHEAP_DEVICE bool is_send() const { return route & kIsSend; }
  SYMHEAP_DEVICE bool is_remote() const { return route & kIsRemote; }
  SYMHEAP_DEVICE bool follows() const { return route & kFollows; }
  SYMHEAP_DEVICE u32 peer() const { return route % kFollows; }
};

struct TransferArgs {
  Watch watch;
  // With these, a message names the whole operand, and takes its member's count of elements there.
  const long long* counts[2];  // of receives, and of sends
  u64* refusal;                // in host memory: 1 + the side whose counts did not fit
  u64 unit_bytes[2];           // what a count of one stands for
  u64 heap_bytes;
  u64 channels, room;  // in the heap
  u32 room_vectors;
  u32 lane_bytes, most_lanes;
  u32 rank, member, members;  // in the domain, in the group, and the group's size
  u32 first_remote;           // what a wait adds to a member of another domain, to name it
  u32 message_count;
  u64 drops_signal;  // a planted fault: the first chunk of each send is never announced
  Message messages[kMaxMessages];
  Window heap;
};

// One lane of one message.
struct Lane {
  Message message;  // its data moves on with each chunk
  u64 bytes_left;
  Channel* channel;
  Landing landing;  // a sender learns it with the grant
  Landing own;      // its part of this rank's room
  Tally tally;      // before the message
  u32 number;
  u32 moved, answered;  // chunks
  bool is_granted, is_queued, was_queued;
  u8 words_owed;  // of its grant, by a receive that was queued

  // An empty message has one empty chunk.
  SYMHEAP_DEVICE bool has_more() const { return moved == 0 || bytes_left > 0; }
  SYMHEAP_DEVICE bool is_open() const { return has_more() || answered < moved; }
};

SYMHEAP_DEVICE u32 lanes_of(const TransferArgs& args, const Message& message) {
  const u32 factor = message.is_remote() ? kRemoteLaneFactor : 1;
  const u64 worthwhile = message.bytes / args.lane_bytes / factor;
  return u32(least<u64>(worthwhile, (args.most_lanes - 1) / factor)) + 1;
}

// Narrows `message` to its member's elements. False if the counts do not fit in the operand.
SYMHEAP_DEVICE bool apply_counts(const TransferArgs& args, Message& message) {
  const long long* const counts = args.counts[message.is_send()];
  if (counts == nullptr) return true;
  const u64 unit = args.unit_bytes[message.is_send()];
  const u64 capacity = unit > 0 ? message.bytes / unit : ~u64(0) >> 1;
  u64 total = 0;
  bool fits = true;
#pragma unroll 4
  for (u32 member = 0; member < args.members; ++member) {
    // A negative count is a huge one.
    const u64 count = load_scalar<u64>(counts + member);
    if (member == message.member) message.data += total * unit, message.bytes = count * unit;
    fits &= count <= capacity - total;
    total += count;
  }
  return fits;
}

// Where a message's lanes are among those of all chains.
struct LaneNumbers {
  u32 first, count;
  u32 taken;  // the lanes that earlier messages of its chain use
};

// Of message `n`, given each message's `lane_counts`.
SYMHEAP_DEVICE LaneNumbers number_lanes(const TransferArgs& args, const u32* lane_counts, u32 n) {
  LaneNumbers numbers = {};
  u32 widest = 0;
#pragma unroll 1
  for (u32 other = 0; other < args.message_count; ++other) {
    if (!args.messages[other].follows()) numbers.count += widest, widest = 0;
    if (other == n) numbers.first = numbers.count, numbers.taken = widest;
    if (lane_counts[other] > widest) widest = lane_counts[other];
  }
  numbers.count += widest;
  return numbers;
}

// This block's lane of `message`.
SYMHEAP_DEVICE Lane open_lane(const TransferArgs& args, Message message, LaneNumbers numbers) {
  const auto [first, count, taken] = numbers;
  const u32 lanes = lanes_of(args, message);
  const u32 number = (blockIdx.x + gridDim.x - first % gridDim.x) % gridDim.x;
  if (number >= lanes) return {{}, 0, nullptr, {}, {}, {}, 0, 1, 1, true};

  constexpr u64 kLine = Landing::kLineBytes;
  const u64 share = ((message.bytes + lanes - 1) / lanes + kLine - 1) / kLine * kLine;
  const u64 start = least(number * share, message.bytes);
  message.data += start;
  // Longer slots would only delay a lone message's first chunk.
  const u32 lines =
      least(args.room_vectors / 8 / kTransferSlots / (count > 16 ? count : 16), 4096u);
  u32 order = 0;
  while (lines >> order > 1) ++order;
  const Landing own =
      Landing::in_slots(args.room + ((first + number) * kTransferSlots * kLine << order), order);
  const u64 offset = message.data - args.heap.peers[args.rank];
  const bool is_mapped = offset < args.heap_bytes && !message.is_remote();

  Channel* const channel = View{args.heap, args.channels}.on<Channel>(
      args.rank, u64(message.member) * args.most_lanes + number);
  const bool is_queued = number < taken;
  const u64 tally = load_scalar<u64>(message.is_send() ? &channel->sent : &channel->received);
  return {message,   least(message.bytes - start, share),
          channel,   is_mapped ? Landing::in_operand(offset) : own,
          own,       Tally::of(tally),
          number,    0,
          0,         !message.is_send(),
          is_queued, is_queued};
}

}  // namespace symheap
