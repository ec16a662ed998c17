// The express form of all_reduce/one_shot_ll.cuh. In place is safe: one thread reads and then
// writes each vector.
#pragma once

#include "all_reduce/one_shot_ll.cuh"
#include "express/greeting.cuh"
#include "express/terms.cuh"

namespace symheap {

template <class T, class Fabric>
class OneShotExpress {
 public:
  template <u32 kVectors>
  struct Own {
    Vec vector[kVectors];
  };

  template <class Seats>
  static SYMHEAP_DEVICE auto load(const Vec* input, u32, const Seats& seats) {
    Own<Seats::kVectors> own = {};
#pragma unroll
    for (u32 k = 0; k < Seats::kVectors; ++k) {
      if (seats.has(k)) own.vector[k] = load_vec(input + seats.index(k));
    }
    return own;
  }

  template <class Seats, u32 kVectors>
  static SYMHEAP_DEVICE void send(const Round& round, const Seats& seats,
                                  const Own<kVectors>& own) {
    const View inbox = round.scratch(round.args.inbox);
#pragma unroll
    for (u32 k = 0; k < kVectors; ++k) {
      if (!seats.has(k)) continue;
      const View slot = inbox.skip(ToAll<Fabric>{round.args.rank, seats.index(k)}.index());
      const Vec v = never_empty(own.vector[k]);
      if constexpr (Fabric::kIsMulticast) {
        Fabric::post(slot)(0, v);
      } else {
        post_to_peers(round, slot, v);
      }
    }
  }

  template <class Seats, class Output, u32 kVectors>
  static SYMHEAP_DEVICE bool sum(const Round& round, const Seats& seats, const Own<kVectors>& own,
                                 Greeting& greeting, Output& output, Vec (&sums)[kVectors]) {
    output.load_ahead();
    Vec* const first = first_term(round, seats.index(0));
    const auto slot = [&](u32 n) {
      const u32 k = n / kRanks, sender = n % kRanks;
      // A switch delivers to the sender too.
      const bool is_sent = Fabric::kIsMulticast || is_posted(sender, round.args.rank);
      return Slot{seats.has(k) && is_sent, sender,
                  first + k * seats.stride() * kRanks + slot_index(sender, 0)};
    };
    Vec terms[kVectors * kRanks];
#pragma unroll
    for (u32 n = 0; n < kVectors * kRanks; ++n) terms[n] = never_empty(own.vector[n / kRanks]);
    if (!receive(round, kReduce, terms, slot, [&] { greeting.look(); })) return false;
    make_empty<kVectors * kRanks>(slot);
#pragma unroll
    for (u32 k = 0; k < kVectors; ++k) {
      if (k == 0 || seats.has(k)) sums[k] = sum_of<T>(terms + k * kRanks);
    }
    return true;
  }
};

}  // namespace symheap
