// The fast path's step across domains: prims/rail.cuh's schedule, where that is one exchange of
// packets. Sums go from registers to the network, and come back to the same threads.
#pragma once

#include "prims/inbox.cuh"
#include "prims/scope.cuh"

namespace symheap {

template <class T>
class FastRail {
 public:
  // Mirrored by runtime/src/plan/rail/algorithm.rs.
  static SYMHEAP_DEVICE bool fits(const CallArgs& args) {
    return args.flow.is_packets && args.flow.stages == 1 && args.flow.chunks == 1;
  }

  // The block brings so many `vectors`.
  SYMHEAP_DEVICE FastRail(const Round& round, u32 vectors)
      : round_(round),
        chunk_(round, 0, {{0, vectors}, share(round)}, share(round)),
        sum_(round.args.flow.sums[0]) {}

  // Turns the domain's `sums` into those of all domains. The whole block calls it, and says whether
  // its waits have succeeded so far. `index(k)` is the vector of a sum that the thread `has(k)`.
  template <u32 kCount, class Index, class Has>
  [[nodiscard]] SYMHEAP_DEVICE bool add(Vec (&sums)[kCount], Index index, Has has, bool ok) const {
    Vec* const outgoing = chunk_.own(0) + chunk_.share();
#pragma unroll
    for (u32 k = 0; k < kCount; ++k) {
      sums[k] = never_empty(OnRail<T>::entering(sums[k]));
      if (has(k)) store_vec(outgoing + index(k), sums[k]);
    }
#pragma unroll 1
    for (u32 i = chunk_.range.end + threadIdx.x; i < chunk_.stride; i += blockDim.x)
      store_vec(outgoing + i, chunk_.stamp_vector());
    if (!__syncthreads_and(ok)) return false;
    Rail<T>(round_, 1, share(round_)).send(chunk_, 0);
    if (!__syncthreads_and(take_stamps())) return false;

    if (sum_.landed_parts == 1) return add_terms<2, kCount>(sums, index, has);
#pragma unroll
    for (u32 k = 0; k < kCount; ++k) {
      const auto only = [&](u32) { return index(k); };
      ok = ok && (!has(k) || add_terms<kMostDomains, 1>(sums + k, only, [](u32) { return true; }));
    }
    return ok;
  }

 private:
  using Term = typename OnRail<T>::Type;

  // Of one exchange.
  static constexpr u32 kMostDomains = 8;

  static SYMHEAP_DEVICE u32 share(const Round& round) { return u32(round.args.rail.scratch); }

  // Where the `n`th of the other domains puts this block's share.
  SYMHEAP_DEVICE Vec* packet(u32 n) const { return chunk_.landing(n) + chunk_.share(); }

  // Awaits and empties all that follows the data. So few threads poll while that is on its way.
  SYMHEAP_DEVICE bool take_stamps() const {
    const u32 each = chunk_.stride - chunk_.range.end, senders = sum_.landed_parts;
    const u64 stamp = chunk_.stamp();
    bool arrived = true;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < each * senders && arrived; at += blockDim.x) {
      const u32 n = at / each, domain = n + (n >= sum_.own_turn);
      Vec* const last = packet(n) + chunk_.stride - 1;
      arrived = wait_until(round_.args.watch, round_.site(kNetwork, 1), [&] {
        let_land(reinterpret_cast<u64*>(last), stamp, pe_of(domain));
        const Vec seen = load_vec_relaxed(last - at % each);
        const u64 low = u64(seen.word[1]) << 32 | seen.word[0];
        return Poll{low == stamp && are_whole(&seen, 1), kRanks + domain, stamp, low};
      });
      if (arrived) store_vec(last - at % each, {kEmpty, kEmpty, kEmpty, kEmpty});
    }
    return arrived;
  }

  // The waits follow the puts, and both begin with the next domain.
  SYMHEAP_DEVICE u32 pe_of(u32 domain) const {
    const u32 senders = sum_.landed_parts;
    return round_.args.rail.steps[senders + (domain + senders - sum_.own_turn) % (senders + 1)].pe;
  }

  // As prims/rail_sum.cuh does, among at most `kDomains`.
  template <u32 kDomains, u32 kCount, class Index, class Has>
  SYMHEAP_DEVICE bool add_terms(Vec* sums, Index index, Has has) const {
    const auto slot = [&](u32 n) {
      const u32 k = n / kDomains, domain = n % kDomains;
      const bool is_sent = has(k) && domain <= sum_.landed_parts && domain != sum_.own_turn;
      return InboxSlot{is_sent, kRanks + domain,
                       packet(domain - (domain > sum_.own_turn)) + index(k)};
    };
    Vec terms[kCount * kDomains];
#pragma unroll
    for (u32 n = 0; n < kCount * kDomains; ++n) terms[n] = sums[n / kDomains];
    if (!receive(round_, kNetwork, terms, slot, [] {})) return false;
    make_empty<kCount * kDomains>(slot);
#pragma unroll
    for (u32 k = 0; k < kCount; ++k)
      sums[k] = OnRail<T>::leaving(total<kDomains>(terms + k * kDomains));
    return true;
  }

  template <u32 kDomains>
  SYMHEAP_DEVICE Vec total(const Vec* terms) const {
    if constexpr (kDomains == 2) return add_rounded<Term>(terms[0], terms[1]);
    Sum<Term> sum = Sum<Term>::identity();
#pragma unroll
    for (u32 domain = 0; domain < kDomains; ++domain) {
      if (domain <= sum_.landed_parts) sum.add(terms[domain]);
    }
    return sum.rounded();
  }

  const Round& round_;
  const RailChunk<T> chunk_;
  const RailSum sum_;
};

}  // namespace symheap
