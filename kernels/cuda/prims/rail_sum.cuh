// The sum that ends a stage of prims/rail.cuh. Terms are added in f32 and rounded once, and a lone
// term is copied. Each vector of a packet is awaited here, and then emptied.
#pragma once

#include "prims/rail_chunk.cuh"

namespace symheap {

// `kTerms` are loaded at once. With more than two, the stage may have any number.
template <class T, u32 kTerms>
class StageSum {
 public:
  SYMHEAP_DEVICE StageSum(const RailChunk<T>& chunk, const RailSum& sum)
      : chunk_(chunk),
        sum_(sum),
        own_(chunk.own(sum.own) + chunk.share()),
        landed_(chunk.landing(sum.landed) + chunk.share()),
        run_(sum.parts * chunk.pitch()),
        all_landed_(sum.landed_parts * chunk.pitch()) {}

  // `sender_of(place)` says who owes that landing. False in the threads whose wait has expired.
  template <class SenderOf>
  [[nodiscard]] SYMHEAP_DEVICE bool run(Site site, SenderOf sender_of) const {
    if (run_ == 0) return true;
    Vec* const to = chunk_.own(sum_.to) + chunk_.share();
#pragma unroll 1
    for (u32 first = threadIdx.x; offset_of(first) < run_; first += kDepth * blockDim.x) {
      u32 offsets[kDepth];
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) offsets[k] = offset_of(first + k * blockDim.x);
      Vec sums[kDepth];
      const auto await = [&](u32 term) { return await_terms(first, term, site, sender_of); };
      if (!add(sums, offsets, await)) return false;
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) {
        const bool is_stamp = chunk_.is_packets() && (offsets[k] + 1) % chunk_.stride == 0;
        if (offsets[k] < run_)
          store_vec(to + offsets[k], is_stamp ? chunk_.stamp_vector() : sums[k]);
      }
    }
    return true;
  }

 private:
  using Term = typename OnRail<T>::Type;

  // The vectors that a thread takes at once.
  static constexpr u32 kDepth = kTerms == 2 ? 2 : 1;

  template <class Await>
  SYMHEAP_DEVICE bool add(Vec (&sums)[kDepth], const u32 (&offsets)[kDepth], Await await) const {
    Vec terms[kDepth * kTerms];
    if constexpr (kTerms == 2) {
      if (!take(terms, 0, offsets, await)) return false;
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) {
        sums[k] = terms[2 * k];
        if constexpr (kIsSummable<T>) {
          if (has(1, offsets[k])) sums[k] = add_rounded<Term>(sums[k], terms[2 * k + 1]);
        }
      }
    } else {
      Sum<Term> total = Sum<Term>::identity();
#pragma unroll 1
      for (u32 first = 0; has(first, offsets[0]); first += kTerms) {
        if (!take(terms, first, offsets, await)) return false;
#pragma unroll
        for (u32 k = 0; k < kTerms; ++k) {
          if (has(first + k, offsets[0])) total.add(terms[k]);
        }
      }
      sums[0] = total.rounded();
    }
    return true;
  }

  // Loads the terms from `first` on, at each of `offsets`. The loop keeps that code to one copy.
  template <class Await>
  SYMHEAP_DEVICE bool take(Vec (&terms)[kDepth * kTerms], u32 first, const u32 (&offsets)[kDepth],
                           Await await) const {
#pragma unroll 1
    for (u32 tries = 1; !try_take(terms, first, offsets) && tries < 2; ++tries) {
      if (!await(first)) return false;
    }
    return true;
  }

  // False if some have not arrived.
  SYMHEAP_DEVICE bool try_take(Vec (&terms)[kDepth * kTerms], u32 first,
                               const u32 (&offsets)[kDepth]) const {
#pragma unroll
    for (u32 n = 0; n < kDepth * kTerms; ++n) {
      const u32 term = first + n % kTerms, offset = offsets[n / kTerms];
      terms[n] = {};
      if (!has(term, offset)) continue;
      const Vec* const at = address(term, offset);
      terms[n] = chunk_.is_packets() ? load_vec_relaxed(at) : load_vec(at);
    }
    if (!chunk_.is_packets()) return true;
    if (!are_whole(terms, kDepth * kTerms)) return false;
#pragma unroll
    for (u32 n = 0; n < kDepth * kTerms; ++n) {
      const u32 term = first + n % kTerms, offset = offsets[n / kTerms];
      if (term != sum_.own_turn && has(term, offset))
        store_vec(address(term, offset), {kEmpty, kEmpty, kEmpty, kEmpty});
    }
    return true;
  }

  // For what `try_take` found missing. It is rare, since a packet's stamp has come already, so it
  // spares registers and waits for one vector at a time.
  template <class SenderOf>
  SYMHEAP_DEVICE bool await_terms(u32 first_vector, u32 first_term, Site site,
                                  SenderOf sender_of) const {
    bool arrived = true;
#pragma unroll 1
    for (u32 n = 0; n < kDepth * kTerms && arrived; ++n) {
      const u32 term = first_term + n % kTerms;
      const u32 offset = offset_of(first_vector + n / kTerms * blockDim.x);
      const auto has_arrived = [&] {
        const Vec seen = has(term, offset) ? load_vec_relaxed(address(term, offset)) : Vec{};
        return are_whole(&seen, 1);
      };
      arrived = wait_until(chunk_.round.args.watch, site, has_arrived, [&] {
        const u32 place = sum_.landed + landed_offset(term, offset) / chunk_.pitch();
        return Poll{false, sender_of(place), 0, kEmpty};
      });
    }
    return arrived;
  }

  // Of the `n`th of this block's vectors in a term. From `run_` on there are none.
  SYMHEAP_DEVICE u32 offset_of(u32 n) const {
    return n + n / chunk_.stride * (chunk_.pitch() - chunk_.stride);
  }

  SYMHEAP_DEVICE u32 landed_offset(u32 term, u32 offset) const {
    return (term - (term > sum_.own_turn)) * run_ + offset;
  }

  // The last term may be shorter than the others.
  SYMHEAP_DEVICE bool has(u32 term, u32 offset) const {
    return offset < run_ && (term == sum_.own_turn || landed_offset(term, offset) < all_landed_);
  }

  SYMHEAP_DEVICE Vec* address(u32 term, u32 offset) const {
    return term == sum_.own_turn ? own_ + offset : landed_ + landed_offset(term, offset);
  }

  const RailChunk<T>& chunk_;
  const RailSum& sum_;
  Vec *const own_, *const landed_;
  const u32 run_, all_landed_;
};

}  // namespace symheap
