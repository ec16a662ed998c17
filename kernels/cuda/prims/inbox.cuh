// Flag-in-data: a message shows its own arrival, as prims/sentinel.cuh says, so a hop needs no
// fence and no barrier.
//
// Emptying must be seen before the next message into that copy, two epochs on. Between calls the
// end of a kernel sees to that. Between the rounds of one call, `finish_round` does.
#pragma once

#include "prims/barrier.cuh"
#include "prims/fingerprint.cuh"
#include "prims/sentinel.cuh"
#include "prims/sum.cuh"

namespace symheap {

// Where a thread finds one message, if it is posted at all.
struct InboxSlot {
  bool is_posted;
  u32 sender;
  Vec* address;
};

// Fills each of `messages` whose `slot(n)` is posted; the others must not look empty. Every look
// loads them all, since a load that depends on a test would wait for the one before it. It also
// calls `meanwhile()`.
template <u32 kCount, class InboxSlots, class Meanwhile>
[[nodiscard]] SYMHEAP_DEVICE bool receive(const Round& round, Phase phase, Vec (&messages)[kCount],
                                          InboxSlots slot, Meanwhile meanwhile) {
  const auto have_arrived = [&] {
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) {
      if (slot(n).is_posted) messages[n] = load_vec_relaxed(slot(n).address);
    }
    meanwhile();
    return are_whole(messages, kCount);
  };
  return wait_until(round.args.watch, round.site(phase), have_arrived, [&] {
    Poll poll = {false, 0, 0, kEmpty};
#pragma unroll
    for (u32 n = 0; n < kCount; ++n) {
      if (!are_whole(messages + n, 1)) poll.peer = slot(n).sender;
    }
    return poll;
  });
}

template <u32 kCount, class InboxSlots>
SYMHEAP_DEVICE void make_empty(InboxSlots slot) {
#pragma unroll
  for (u32 n = 0; n < kCount; ++n) {
    if (slot(n).is_posted) store_vec(slot(n).address, {kEmpty, kEmpty, kEmpty, kEmpty});
  }
}

// A `Route{rank, i}` says where vector `i` of the input goes: `index()` in the inbox, and
// `post(slot, vector)` to whom.
template <class Route>
SYMHEAP_DEVICE void post_input(const Route& route, View inbox, const Vec& v) {
  route.post(inbox.skip(route.index()), never_empty(v));
}

// Sends the input to inboxes. Each thread's first vector is prims/call.cuh's head start.
template <class T, class Route>
class Outbox {
 public:
  SYMHEAP_DEVICE Outbox(const CallArgs& args, Extent extent)
      : from_(pinned(threadIdx.x < ahead(args, extent)
                         ? reinterpret_cast<u64>(args.input + extent.first_byte) +
                               threadIdx.x * sizeof(Vec)
                         : 0)),
        offset_(pinned((blockIdx.x * args.scratch + Route{args.rank, threadIdx.x}.index()) *
                       sizeof(Vec))) {}

  SYMHEAP_DEVICE Vec load() const {
    return from_ ? load_vec(reinterpret_cast<const Vec*>(from_)) : Vec{};
  }

  SYMHEAP_DEVICE void send(const CallArgs& args, u64 epoch, const Vec& loaded) const {
    const View slot = {args.workspace, args.inbox.start(epoch) + offset_};
    if (from_) Route{args.rank, threadIdx.x}.post(slot, never_empty(loaded));
  }

  template <u32 kLoads>
  static SYMHEAP_DEVICE void send_rest(const Round& round, View inbox) {
    const Range rest = {round.index == 0 ? ahead(round.args, round.extent) : 0, round.span().end};
    round.input<T>().template send<kLoads>(
        rest, [&](u32 i, const Vec& v) { post_input(Route{round.args.rank, i}, inbox, v); });
  }

 private:
  // The vectors that go ahead. A call that is skipped or delayed on purpose sends none.
  static SYMHEAP_DEVICE u32 ahead(const CallArgs& args, Extent extent) {
    const bool may = is_vector_aligned(args.input) && args.rounds > 0 && args.delay_us == 0;
    return may ? least<u32>(extent.bytes / sizeof(Vec), blockDim.x) : 0;
  }

  const u64 from_, offset_;
};

// One thread's view of its block's inbox. After a wait has expired, its sources yield garbage.
template <class Fabric, bool kCrossesNetwork>
class Inbox {
 public:
  // Also starts the fingerprint exchange. Across domains, it ends before any sum leaves the domain.
  SYMHEAP_DEVICE explicit Inbox(const Round& round) : round_(round) {
    round.delay_before(kEntry);
    Fingerprints::send(round);
  }

  SYMHEAP_DEVICE View view() const { return round_.scratch(round_.args.inbox); }
  SYMHEAP_DEVICE bool ok() const { return ok_; }

  // The `produce` of prims/scope.cuh, for the sums of one message from each rank, in one chunk.
  template <class T>
  SYMHEAP_DEVICE auto sums() {
    return [this](Range range, const auto& to) {
      Vec* const own = view().on(round_.args.rank);
      const auto address = [=](u32 sender, u32 i) {
        return own + slot_index(sender, i - range.begin);
      };
      const auto load = [=](u32 sender, u32 i) { return load_vec_relaxed(address(sender, i)); };
      const auto settle = [=](auto& terms, u32 first, u32 count, u32 i) {
        take(terms, count, kReduce, first, [=](u32 k) { return address(first + k, i); });
      };
      to.receive(range, summed<T, kRanks>(load, settle));
      return !kCrossesNetwork || (Fingerprints::wait(round_) && ok_);
    };
  }

  // A source: vectors from `start` on, each sent by the rank to which it is dealt.
  SYMHEAP_DEVICE auto gathered(u32 start) {
    return Gathered{*this, view().on(round_.args.rank, start)};
  }

  // Ends the round. All threads of the block must call it.
  [[nodiscard]] SYMHEAP_DEVICE bool finish_round() {
    if (!kCrossesNetwork && !Fingerprints::wait(round_)) return false;
    const bool is_last = round_.index + 1 == round_.args.rounds;
    return is_last || (__syncthreads_and(ok_) && barrier<Fabric>(round_, kExit));
  }

 private:
  using Fingerprints = FingerprintExchange<Fabric, kCrossesNetwork>;

  struct Gathered {
    static constexpr u32 kBatch = kLoadsInFlight / 2;
    Inbox& inbox;
    Vec* vectors;

    SYMHEAP_DEVICE Vec fetch(u32 i) const { return load_vec_relaxed(vectors + i); }
    SYMHEAP_DEVICE Vec finish(u32 i, const Vec& fetched) const {
      Vec one[] = {fetched};
      inbox.take(one, 1, kBroadcast, dealt_to(i), [&](u32) { return vectors + i; });
      return one[0];
    }
  };

  // Loads the first `count` of `terms` again until they are whole, then empties their places.
  // Term k comes from rank `first + k`.
  template <u32 kSize, class Address>
  SYMHEAP_DEVICE void take(Vec (&terms)[kSize], u32 count, Phase phase, u32 first,
                           Address address) {
    const auto slot = [&](u32 k) { return InboxSlot{k < count, first + k, address(k)}; };
    ok_ = ok_ && (are_whole(terms, kSize) || receive(round_, phase, terms, slot, [] {}));
    make_empty<kSize>(slot);
  }

  const Round& round_;
  bool ok_ = true;
};

}  // namespace symheap
