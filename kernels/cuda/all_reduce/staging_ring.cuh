// Two-shot on operands that peers cannot reach, with the copies hidden behind the sums.
//
// A block's span passes through a ring of slots in the staging area, a chunk at a time. With a rail
// of S stages, or S = 0 in one domain, tick t does this:
//
//   1. Copy chunk t + 1 of the input to its slot.
//   2. Wait for every rank's flag t, and then set flag t + 1. It is awaited only a tick later.
//   3. Sum the own lines of chunk t. They are back from the rail, and in their slot, S ticks later.
//   4. Copy the sums of chunk t - S - 2 to the output.
//
// So flag t releases the chunks up to t and their sums up to t - S - 2, and says that its rank has
// read the sums up to t - S - 4. Step 1 knows flag t - 1, so S + 6 slots suffice. The exit barrier
// covers the sums that are left. In place is safe, since a chunk is copied in before it is out.
//
// Lines are dealt to the ranks in turn, so that all links are used at once. Sums stay with their
// owner, unless a switch spreads them.
#pragma once

#include "all_reduce/operands.cuh"
#include "prims/scope.cuh"

namespace symheap {

// A source: the lines of `source` that are dealt to `rank`.
template <class Source>
struct OwnLines {
  static constexpr u32 kBatch = Source::kBatch;
  Source source;
  u32 rank;

  SYMHEAP_DEVICE auto fetch(u32 i) const { return source.fetch(dealt_index(rank, i)); }
  template <class Fetched>
  SYMHEAP_DEVICE Vec finish(u32 i, const Fetched& fetched) const {
    return source.finish(dealt_index(rank, i), fetched);
  }
};

template <class Source>
SYMHEAP_DEVICE OwnLines<Source> own_lines(Source source, u32 rank) {
  return {source, rank};
}

template <class T, class Fabric, class Scope>
class StagingRing {
 public:
  SYMHEAP_DEVICE explicit StagingRing(const Round& round)
      : round_(round), slots_(round.scratch(round.args.staging)) {}

  [[nodiscard]] SYMHEAP_DEVICE bool run(const Tensor<T>& output) const {
    u32 tick = 0;
    const auto produce = [&](Range own, const auto& to) {
    // The first tick makes up for the one before it. The loop keeps that code to one copy.
#pragma unroll 1
      for (u32 next = tick + (tick > 0); next <= tick + 1; ++next) {
        if (next < chunks()) copy_in(next);
        if (!pass_flags(next)) return false;
      }
      to.receive(own, own_lines(Fabric::template load_reduce<T>(slot_of(tick)), rank()));
      if (tick >= lag()) copy_out<true>(tick - lag(), output);
      ++tick;
      return true;
    };

    const Range own = dealt_range(rank(), round_.span().end);
    if constexpr (Scope::kCrossesNetwork) {
      const auto sink = [&](u32 i, const Vec& sum) { keep(slots_, i % (slots() * share()), sum); };
      if (!Scope::template sum<T>(round_, own, into(sink), produce)) return false;
    } else {
#pragma unroll 1
      while (tick < chunks()) {
        const auto sink = [&, slot = slot_of(tick)](u32 i, const Vec& sum) { keep(slot, i, sum); };
        if (!produce(own.part(tick, share()), into(sink))) return false;
      }
    }

    if (!barrier<Fabric>(round_, kExit)) return false;
#pragma unroll 1
    for (u32 n = chunks() - least(chunks(), lag()); n < chunks(); ++n) copy_out<false>(n, output);
    return true;
  }

 private:
  static constexpr u32 kLoads = Staged<T>::kLoads;

  SYMHEAP_DEVICE u32 rank() const { return round_.args.rank; }
  SYMHEAP_DEVICE u32 chunks() const { return round_.args.flow.chunks; }

  // The vectors of a chunk that one rank sums.
  SYMHEAP_DEVICE u32 share() const {
    return (Scope::kCrossesNetwork ? round_.args.rail.parts : 1) * u32(round_.args.rail.scratch);
  }

  SYMHEAP_DEVICE u32 lag() const {
    return 2 + (Scope::kCrossesNetwork ? round_.args.flow.stages : 0);
  }
  // Mirrored by runtime/src/plan/ring.rs.
  SYMHEAP_DEVICE u32 slots() const { return lag() + 4; }

  SYMHEAP_DEVICE Range chunk(u32 number) const {
    return round_.span().part(number, kRanks * share());
  }

  // Set back by the laps before it, so that it takes the chunk's indices in the span.
  SYMHEAP_DEVICE View slot_of(u32 number) const {
    return slots_.skip(-u64((number - number % slots()) * kRanks * share()));
  }

  SYMHEAP_DEVICE void copy_in(u32 number) const {
    round_.input<T>().template send<kLoads>(chunk(number), write_to(slot_of(number).on(rank())));
  }

  SYMHEAP_DEVICE void keep(View slot, u32 i, const Vec& sum) const {
    if constexpr (Fabric::kIsMulticast) return Fabric::store(slot)(dealt_index(rank(), i), sum);
    store_vec(slot.on(rank(), dealt_index(rank(), i)), sum);
  }

  // While the ring still turns, the output must not push it out of L2.
  template <bool kIsTurning>
  SYMHEAP_DEVICE void copy_out(u32 number, const Tensor<T>& output) const {
    const auto load = [&, slot = slot_of(number)](u32 i) {
      return load_vec(slot.on(Fabric::kIsMulticast ? rank() : dealt_to(i), i));
    };
    output.template receive<kIsTurning>(chunk(number), loaded<kLoads>(load));
  }

  // Waits for the flags before `next`, and sets that one. The vote is also the block's barrier for
  // the release.
  [[nodiscard]] SYMHEAP_DEVICE bool pass_flags(u32 next) const {
    if (next == 0) round_.delay_before(kEntry);
    bool arrived = true;
    for (u32 sender = threadIdx.x; next > 0 && sender < kRanks && arrived; sender += blockDim.x) {
      arrived = wait(sender, next - 1);
      Fabric::after_wait();
    }
    if (!__syncthreads_and(arrived)) return false;
    if (next < chunks()) signal<Fabric, Order::kRelease>(round_, kEntry, next);
    return true;
  }

  // A flag's steps wrap, but no rank is more than one ahead.
  [[nodiscard]] SYMHEAP_DEVICE bool wait(u32 sender, u32 tick) const {
    const View flags = round_.current(round_.args.flags);
    const u64* const flag = flags.on<u64>(rank(), flag_slot(kEntry, sender));
    // The host sees a tick's low byte, and takes 0 there for the start of the round.
    const Site site = round_.site(kEntry, tick - (tick > 0 && tick % 256 == 0));
    return wait_until(round_.args.watch, site, [&] {
      const u64 seen = load_flag<Order::kAcquire>(flag), expected = token_at(round_, tick);
      return Poll{seen == expected || seen == token_at(round_, tick + 1), sender, expected, seen};
    });
  }

  const Round& round_;
  const View slots_;
};

}  // namespace symheap
