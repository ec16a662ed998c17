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
        landed_(chunk.landing(sum.landed) + chunk.share()) {}

  // `sender_of(place)` says who owes that landing. `intercept(i, sum)` sees the block's `i`th sum
  // of a part, and says whether it takes it. False in the threads whose wait has expired.
  template <class SenderOf, class Intercept>
  [[nodiscard]] SYMHEAP_DEVICE bool run(Site site, SenderOf sender_of, Intercept intercept) const {
    const u32 tiles_in_part = (chunk_.stride + kTile - 1) / kTile;
    Vec* const to = chunk_.own(sum_.to) + chunk_.share();
#pragma unroll 1
    for (u32 number = threadIdx.x / kWarpLanes; number < tiles_in_part * sum_.parts;
         number += blockDim.x / kWarpLanes) {
      const Tile tile = tile_at(number / tiles_in_part, number % tiles_in_part);
      Vec sums[kDepth];
      if (!add(sums, tile, [&](u32 term) { return await_terms(tile, term, site, sender_of); }))
        return false;
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) {
        const u32 i = tile.first + k * kWarpLanes;
        if (i >= chunk_.stride || intercept(i, sums[k])) continue;
        const bool is_stamp = chunk_.is_packets() && i + 1 == chunk_.stride;
        store_vec(to + tile.part * chunk_.pitch() + i, is_stamp ? chunk_.stamp_vector() : sums[k]);
      }
    }
    return true;
  }

 private:
  using Term = typename OnRail<T>::Type;

  // A warp takes a tile at a time, and each of its threads so many vectors of that.
  static constexpr u32 kDepth = kLoadsInFlight / kTerms, kTile = kDepth * kWarpLanes;

  struct Tile {
    u32 part;
    u32 first;  // this thread's, in the block's share of the part
    u32 terms;
  };

  // The last term may have fewer parts than the others.
  SYMHEAP_DEVICE Tile tile_at(u32 part, u32 number) const {
    const u32 landed = kTerms == 2 ? part < sum_.landed_parts
                                   : (sum_.landed_parts + sum_.parts - 1 - part) / sum_.parts;
    return {part, number * kTile + threadIdx.x % kWarpLanes, landed + (sum_.own_turn <= landed)};
  }

  template <class Await>
  SYMHEAP_DEVICE bool add(Vec (&sums)[kDepth], const Tile& tile, Await await) const {
    Vec terms[kDepth * kTerms];
    if constexpr (kTerms == 2) {
      if (!take(terms, tile, 0, await)) return false;
#pragma unroll
      for (u32 k = 0; k < kDepth; ++k) {
        sums[k] = terms[2 * k];
        if constexpr (kIsSummable<T>) {
          if (tile.terms > 1) sums[k] = add_rounded<Term>(sums[k], terms[2 * k + 1]);
        }
      }
    } else {
      static_assert(kDepth == 1);
      Sum<Term> total = Sum<Term>::identity();
#pragma unroll 1
      for (u32 first = 0; first < tile.terms; first += kTerms) {
        if (!take(terms, tile, first, await)) return false;
#pragma unroll
        for (u32 k = 0; k < kTerms; ++k) {
          if (first + k < tile.terms) total.add(terms[k]);
        }
      }
      sums[0] = total.rounded();
    }
    return true;
  }

  // Loads the terms from `first` on. The loop keeps that code to one copy.
  template <class Await>
  SYMHEAP_DEVICE bool take(Vec (&terms)[kDepth * kTerms], const Tile& tile, u32 first,
                           Await await) const {
#pragma unroll 1
    for (u32 tries = 1; !try_take(terms, tile, first) && tries < 2; ++tries) {
      if (!await(first)) return false;
    }
    return true;
  }

  // False if some have not arrived.
  SYMHEAP_DEVICE bool try_take(Vec (&terms)[kDepth * kTerms], const Tile& tile, u32 first) const {
#pragma unroll
    for (u32 n = 0; n < kDepth * kTerms; ++n) {
      const u32 term = first + n % kTerms;
      terms[n] = {};
      if (!has(tile, term, n / kTerms)) continue;
      const Vec* const at = address(tile, term, n / kTerms);
      terms[n] = chunk_.is_packets() ? load_vec_relaxed(at) : load_vec(at);
    }
    if (!chunk_.is_packets()) return true;
    if (!are_whole(terms, kDepth * kTerms)) return false;
#pragma unroll
    for (u32 n = 0; n < kDepth * kTerms; ++n) {
      const u32 term = first + n % kTerms;
      if (term != sum_.own_turn && has(tile, term, n / kTerms))
        store_vec(address(tile, term, n / kTerms), {kEmpty, kEmpty, kEmpty, kEmpty});
    }
    return true;
  }

  // For what `try_take` found missing. It is rare, since a packet's stamp has come already, so it
  // spares registers and waits for one vector at a time.
  template <class SenderOf>
  SYMHEAP_DEVICE bool await_terms(const Tile& tile, u32 first, Site site,
                                  SenderOf sender_of) const {
    bool arrived = true;
#pragma unroll 1
    for (u32 n = 0; n < kDepth * kTerms && arrived; ++n) {
      const u32 term = first + n % kTerms, k = n / kTerms;
      const auto has_arrived = [&] {
        const Vec seen = has(tile, term, k) ? load_vec_relaxed(address(tile, term, k)) : Vec{};
        return are_whole(&seen, 1);
      };
      arrived = wait_until(chunk_.round.args.watch, site, has_arrived, [&] {
        return Poll{false, sender_of(sum_.landed + landed_part(tile, term)), 0, kEmpty};
      });
    }
    return arrived;
  }

  // These take the thread's `k`th vector of a term.
  SYMHEAP_DEVICE bool has(const Tile& tile, u32 term, u32 k) const {
    return term < tile.terms && tile.first + k * kWarpLanes < chunk_.stride;
  }

  SYMHEAP_DEVICE Vec* address(const Tile& tile, u32 term, u32 k) const {
    const bool is_own = term == sum_.own_turn;
    const u32 part = is_own ? tile.part : landed_part(tile, term);
    return (is_own ? own_ : landed_) + (part * chunk_.pitch() + tile.first) + k * kWarpLanes;
  }

  SYMHEAP_DEVICE u32 landed_part(const Tile& tile, u32 term) const {
    return (term - (term > sum_.own_turn)) * sum_.parts + tile.part;
  }

  const RailChunk<T>& chunk_;
  const RailSum& sum_;
  Vec *const own_, *const landed_;
};

}  // namespace symheap
