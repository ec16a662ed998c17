// Sends and receives that progress together. Only the two sides of a message meet, so it takes no
// call number and no epoch: each lane counts for itself, in transfer/channel.cuh's words.
//
//   1. The receiver grants the lane. That tells the message's length, and where chunks land.
//   2. The sender writes a chunk there, and releases its arrival. Across domains it copies
//      the chunk to its own room, and puts it from there.
//   3. The receiver acquires that, copies the chunk out, and releases a credit for its slot.
//   4. The sender ends when all its chunks have their credits.
//
// So nobody writes to a rank that has not asked for it, and nothing is in flight from a rank's room
// when its kernel ends. Sides that disagree about the size never get past step 1. An operand in the
// heap is granted as it lies, within a domain, and then step 3 has nothing to copy or release.
//
// A block has a lane of several messages, and waits for whichever is ready first. Thread 0 does the
// waiting and the bookkeeping, and hands the block one `Move` at a time.
#pragma once

#include "prims/scope.cuh"
#include "transfer/lanes.cuh"

namespace symheap {

// A copy, and then the word that tells the other side of it.
struct Move {
  const char* from;
  char* to;
  u32 bytes;
  bool is_remote, is_last;
  Put put;  // within a domain only its word is sent, to the rank `pe`
  bool has_nothing_to_release = false;
};

// The kernel's shared memory. Its size is mirrored by kernels/src/abi.rs.
struct Transfers {
  Lane lanes[kMaxMessages];
  u32 lane_counts[kMaxMessages];
  Move move;
};

// The whole units of `Bits` from byte `at` on. Gives the byte after the last.
template <class Bits>
SYMHEAP_DEVICE u32 copy_units(char* to, const char* from, u32 at, u32 bytes) {
  if ((reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % sizeof(Bits) != 0) return at;
  const u32 end = bytes - bytes % sizeof(Bits);
#pragma unroll 4
  for (at += threadIdx.x * sizeof(Bits); at < end; at += blockDim.x * sizeof(Bits))
    store_scalar(to + at, load_scalar<Bits>(from + at));
  return end;
}

// By the widest accesses that suit both addresses.
SYMHEAP_DEVICE void copy_bytes(char* to, const char* from, u32 bytes) {
  const u32 whole = is_vector_aligned(to) && is_vector_aligned(from) ? bytes / sizeof(Vec) : 0;
  transform({0, whole}, read_from(reinterpret_cast<const Vec*>(from)),
            write_to(reinterpret_cast<Vec*>(to)));
  const u32 in_words = copy_units<u32>(to, from, whole * sizeof(Vec), bytes);
  copy_units<u8>(to, from, copy_units<u16>(to, from, in_words, bytes), bytes);
}

template <bool kCrossesNetwork>
class Courier {
 public:
  SYMHEAP_DEVICE explicit Courier(const TransferArgs& args) : args_(args) {}

  // The whole block calls it. False if counts on the device do not fit, in all blocks alike.
  SYMHEAP_DEVICE bool open_lanes() const {
    const u32 n = threadIdx.x;
    Message message = args_.messages[least(n, args_.message_count - 1)];
    const bool fits = n >= args_.message_count || apply_counts(args_, message);
    if (!fits) store_flag<Order::kRelaxed>(args_.refusal, 1 + message.is_send());
    if (n < args_.message_count) all().lane_counts[n] = lanes_of(args_, message);
    if (!__syncthreads_and(fits)) return false;
    if (n < args_.message_count)
      all().lanes[n] = open_lane(args_, message, number_lanes(args_, all().lane_counts, n));
    __syncthreads();
    return true;
  }

  // Step 1. Earlier kernels have ended, so these words have nothing to release.
  SYMHEAP_DEVICE void grant() const {
    const auto word = [&](u32 n) {
      const Lane& lane = all().lanes[n / 2];
      const bool is_due = lane.is_open() && !lane.was_queued && !lane.message.is_send();
      return is_due ? grant_word(lane, n % 2) : Put{};
    };
    const auto is_remote = [&](u32 n) { return all().lanes[n / 2].message.is_remote(); };
#pragma unroll 1
    for (u32 n = threadIdx.x; n < 2 * args_.message_count; n += blockDim.x) {
      const Put put = word(n);
      if (put.is_sent && !is_remote(n)) store_flag<Order::kRelaxed>(on_peer(put), put.value);
    }
    if constexpr (kCrossesNetwork) {
      put_each(2 * args_.message_count, [&](u32 n) { return is_remote(n) ? word(n) : Put{}; });
    } else {
      __syncthreads();
    }
  }

  // The whole block calls it.
  SYMHEAP_DEVICE void run() {
    while (true) {
      if (threadIdx.x == 0) all().move = next_move();
      __syncthreads();
      const Move move = all().move;
      if (move.is_last) return;
      copy_bytes(move.to, move.from, move.bytes);
      __syncthreads();
      if (!move.is_remote && move.put.is_sent && threadIdx.x == 0) {
        if (move.has_nothing_to_release) {
          store_flag<Order::kRelaxed>(on_peer(move.put), move.put.value);
        } else {
          store_flag<Order::kRelease>(on_peer(move.put), move.put.value);
        }
      }
      if constexpr (kCrossesNetwork) {
        if (move.is_remote) put_each(1, [&](u32) { return move.put; });
      }
    }
  }

 private:
  // Chunks count their bytes in 32 bits.
  static constexpr u32 kMostDirectBytes = 1 << 30;

  static SYMHEAP_DEVICE Transfers& all() { return shared_memory<Transfers>(); }

  // Ends with the last move when all lanes are done, or a wait has expired.
  SYMHEAP_DEVICE Move next_move() {
    while (true) {
      u32 progress = 0, open = 0;
#pragma unroll 1
      for (u32 n = 0; n < args_.message_count; ++n) {
        const Lane& lane = all().lanes[n];
        progress += lane.tally.chunks + lane.moved + lane.answered;
        open += lane.is_open();
      }
      Poll poll;
      if (open == 0 ||
          !wait_until(args_.watch, {progress, kTransfer, 0}, [&] { return poll = find_ready(); })) {
        return {nullptr, nullptr, 0, false, true};
      }
      Lane& lane = all().lanes[turn_];
      if (lane.words_owed > 0)
        return {nullptr, nullptr,
                0,       lane.message.is_remote(),
                false,   grant_word(lane, --lane.words_owed)};
      if (!lane.message.is_send()) return take_chunk(lane, payload_of(poll.seen), progress);
      if (may_send(lane)) return send_chunk(lane);
      if (lane.is_granted) {
        ++lane.answered;
        if (!lane.is_open()) close(lane, &lane.channel->sent);
      } else {
        lane.landing = {payload_of(poll.seen)}, lane.is_granted = true;
      }
    }
  }

  // Lanes take turns. If none is ready, it tells of one that is waiting: where there is one, of a
  // lane whose other side has granted another size.
  SYMHEAP_DEVICE Poll find_ready() {
    Poll told = {};
#pragma unroll 1
    for (u32 tries = 0; tries < args_.message_count; ++tries) {
      turn_ = turn_ + 1 == args_.message_count ? 0 : turn_ + 1;
      const Lane& lane = all().lanes[turn_];
      if (!lane.is_open() || lane.is_queued) continue;
      const Poll poll = look_at(lane);
      if (poll.arrived) return poll;
      if (told.expected == 0 || (poll.seen ^ poll.expected) >> kPayloadBits == 0) told = poll;
    }
    return told;
  }

  SYMHEAP_DEVICE Poll look_at(const Lane& lane) const {
    const Message& message = lane.message;
    const u32 peer = message.is_remote() ? args_.first_remote + message.member : message.peer();
    // Where the payload is news, only the rest of the word is compared.
    const auto look = [&](u64* word, u64 expected, bool is_news) {
      if (kCrossesNetwork && message.is_remote()) let_land(word, expected, message.peer());
      const u64 seen = load_flag<Order::kAcquire>(word);
      return Poll{seen - (is_news ? payload_of(seen) : 0) == expected, peer, expected, seen};
    };
    Channel& channel = *lane.channel;
    if (lane.words_owed > 0) return {true, peer, 0, 0};
    if (!message.is_send()) {
      const u32 chunk = lane.tally.chunks + lane.moved;
      return look(&channel.arrivals[chunk % kTransferSlots], word_of(kArrival, chunk), true);
    }
    if (!lane.is_granted) {
      const Poll size = look(&channel.grant, grant_of(lane, message.bytes), false);
      return size.arrived ? look(&channel.landing, grant_of(lane, 0), true) : size;
    }
    if (may_send(lane)) return {true, peer, 0, 0};
    const u32 chunk = lane.tally.chunks + lane.answered;
    return look(&channel.credits[chunk % kTransferSlots], word_of(kCredit, chunk), false);
  }

  static SYMHEAP_DEVICE bool may_send(const Lane& lane) {
    return lane.is_granted && lane.has_more() && lane.moved - lane.answered < kTransferSlots;
  }

  // Step 2.
  SYMHEAP_DEVICE Move send_chunk(Lane& lane) const {
    const Message& message = lane.message;
    const u32 chunk = lane.tally.chunks + lane.moved;
    u32 most = lane.landing.is_direct() ? kMostDirectBytes : lane.landing.slot_bytes();
    if (message.is_remote()) most = least(most, lane.own.slot_bytes());
    const u32 bytes = u32(least<u64>(lane.bytes_left, most));
    Move move = {message.data,
                 nullptr,
                 bytes,
                 message.is_remote(),
                 false,
                 signal(lane, &other_side(lane)->arrivals[chunk % kTransferSlots],
                        word_of(kArrival, chunk, bytes))};
    move.put.is_sent = !args_.drops_signal || lane.moved > 0;
    if (message.is_remote()) {
      move.to = slot(args_.rank, lane.own, chunk);
      move.put.from = reinterpret_cast<Vec*>(move.to);
      move.put.to = reinterpret_cast<Vec*>(slot(args_.rank, lane.landing, chunk));
      move.put.vectors = (bytes + sizeof(Vec) - 1) / sizeof(Vec);
    } else {
      move.to = slot(message.peer(), lane.landing, chunk);
      if (lane.landing.is_direct()) lane.landing.payload += bytes;
    }
    advance(lane, bytes);
    return move;
  }

  // Step 3.
  SYMHEAP_DEVICE Move take_chunk(Lane& lane, u32 bytes, u32 progress) const {
    const Message& message = lane.message;
    const u32 chunk = lane.tally.chunks + lane.moved;
    if constexpr (kCrossesNetwork) {
      const Site site = {progress, kTransfer, 0};
      if (message.is_remote() &&
          !wait_for_transport(args_.watch, site, args_.rank, Errand::kShowArrivals))
        return {nullptr, nullptr, 0, false, true};
    }
    const Move move = {
        slot(args_.rank, lane.own, chunk),
        message.data,
        lane.landing.is_direct() ? 0 : bytes,
        message.is_remote(),
        false,
        signal(lane, &other_side(lane)->credits[chunk % kTransferSlots], word_of(kCredit, chunk)),
        lane.landing.is_direct()};
    advance(lane, bytes);
    ++lane.answered;
    if (!lane.is_open()) close(lane, &lane.channel->received);
    return move;
  }

  static SYMHEAP_DEVICE void advance(Lane& lane, u32 bytes) {
    lane.message.data += bytes, lane.bytes_left -= bytes, ++lane.moved;
  }

  // Of the lane whose turn it is. It hands its channel to the next of its chain.
  SYMHEAP_DEVICE void close(const Lane& lane, u64* tally) const {
    const Tally after = {lane.tally.chunks + lane.moved, lane.tally.messages + 1};
    store_scalar(tally, after.word());
#pragma unroll 1
    for (u32 n = turn_ + 1; n < args_.message_count && args_.messages[n].follows(); ++n) {
      Lane& next = all().lanes[n];
      if (!next.is_queued) continue;
      next.tally = after, next.is_queued = false, next.words_owed = next.message.is_send() ? 0 : 2;
      return;
    }
  }

  // One of the two words of step 1.
  SYMHEAP_DEVICE Put grant_word(const Lane& lane, u32 which) const {
    Channel* const theirs = other_side(lane);
    return which == 0 ? signal(lane, &theirs->grant, grant_of(lane, lane.message.bytes))
                      : signal(lane, &theirs->landing, grant_of(lane, lane.landing.payload));
  }

  static SYMHEAP_DEVICE u64 grant_of(const Lane& lane, u64 payload) {
    return word_of(kGrant, lane.tally.messages, payload);
  }

  // The channel that the other side has for this rank, by its address in this rank's heap.
  SYMHEAP_DEVICE Channel* other_side(const Lane& lane) const {
    return View{args_.heap, args_.channels}.on<Channel>(
        args_.rank, u64(args_.member) * args_.most_lanes + lane.number);
  }

  SYMHEAP_DEVICE Put signal(const Lane& lane, u64* word, u64 value) const {
    Vec* const nothing = View{args_.heap, args_.room}.on(args_.rank);
    return {true, nothing, nothing, 0, word, value, lane.message.peer()};
  }

  SYMHEAP_DEVICE u64* on_peer(const Put& put) const {
    const u64 offset = reinterpret_cast<char*>(put.flag) - args_.heap.peers[args_.rank];
    return View{args_.heap, offset}.on<u64>(put.pe);
  }

  SYMHEAP_DEVICE char* slot(u32 rank, Landing landing, u32 chunk) const {
    return args_.heap.peers[rank] + landing.offset_of(chunk);
  }

  const TransferArgs& args_;
  u32 turn_ = 0;
};

template <class Scope>
SYMHEAP_DEVICE void transfer(const TransferArgs& args) {
  wait_for_previous_kernel();
  release_next_kernel();
  u64* const poison = &args.watch.state().poison;
  if (!__syncthreads_and(load_flag<Order::kRelaxed>(poison) == 0)) return;
  Courier<Scope::kCrossesNetwork> courier(args);
  if (!courier.open_lanes()) return store_flag<Order::kRelaxed>(poison, 1);
  courier.grant();
  courier.run();
}

}  // namespace symheap
