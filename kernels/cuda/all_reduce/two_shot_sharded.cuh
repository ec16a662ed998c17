// Two-shot with a sharded residual, within one domain: a rank normalises only its own rows, and
// sends them finished. In each turn, a block takes the same few rows of every rank's shard.
//
//   1. Publish the input and pass the entry barrier.
//   2. Sum the own rows over all ranks, add the residual and normalise them, into the own slot of
//      the staging area: here, or through a switch on all ranks. No other rank reads those terms.
//   3. Pass the exit barrier. Its release covers step 2, so all slots are whole and the input free.
//   4. Store every rank's rows, and quantise them. The slots are reused two epochs later.
//
// That is a round for each turn. Where peers reach the input and `norm_out`, and nothing is
// quantised, step 2 stores to all ranks' `norm_out` instead, and one round takes all turns. The
// entry barrier then also says that it may be overwritten. It may be the input: one thread reads
// and then writes each vector, and no other rank touches it.
#pragma once

#include "all_reduce/operands.cuh"
#include "epilogue/fused.cuh"
#include "prims/multicast.cuh"

namespace symheap {

// In place of a quantiser: gives each normalised vector to a sink.
template <class Sink>
struct ToSink {
  static constexpr bool kScalesRows = false;
  Sink sink;
  u32 row_vectors;

  SYMHEAP_DEVICE void store(Place at, const Vec& y, float) const {
    if (at.exists) sink(at.row * row_vectors + at.column, y);
  }
};

template <class Quant>
constexpr bool kQuantizes = true;
template <class Access>
constexpr bool kQuantizes<Unquantized<Access>> = false;

// Whether finished rows go to the output as they are, in whole vectors.
template <class Quant>
constexpr bool kOnlyCopies = false;
template <class T>
constexpr bool kOnlyCopies<Unquantized<RowAccess<T, false>>> = true;

template <class T, class Fabric, class Operands, class Access, class Quant>
class ShardedRound {
 public:
  SYMHEAP_DEVICE ShardedRound(const EpilogueArgs& args, const Round& round)
      : args_(args), round_(round), rank_(round.args.rank) {}

  SYMHEAP_DEVICE bool run() const {
    if (!enter()) return false;
    if (has_direct_output()) {
      send_own_rows();
    } else {
      normalize(tokens_of(rank_), to_own_slot());
    }
    if (!barrier<Fabric>(round_, kExit)) return false;
    if (!has_direct_output()) deliver();
    return true;
  }

 private:
  using Passes = TwoPasses<Access, NoSharedRows, 2>;

  SYMHEAP_DEVICE Range tokens_of(u32 owner, u32 turn) const {
    const Range shard = Range{0, args_.tokens}.part(owner, (args_.tokens + kRanks - 1) / kRanks);
    return shard.part(turn * gridDim.x + blockIdx.x, args_.batch_rows);
  }

  SYMHEAP_DEVICE Range tokens_of(u32 owner) const { return tokens_of(owner, round_.index); }

  SYMHEAP_DEVICE bool has_direct_output() const {
    return !Operands::kStaged && !kQuantizes<Quant> && round_.args.outputs.peers[0] != nullptr;
  }

  SYMHEAP_DEVICE u64 first_byte(Range tokens) const {
    return u64(tokens.begin) * args_.row_vectors * sizeof(Vec);
  }

  SYMHEAP_DEVICE View slot_of(u32 owner) const {
    return round_.scratch(round_.args.staging).skip(owner * round_.args.shard);
  }

  SYMHEAP_DEVICE bool enter() const {
    if constexpr (!Operands::kStaged) return Direct<T>{round_}.template enter<Fabric>();
#pragma unroll 1
    for (u32 owner = 0; owner < kRanks; ++owner) {
      const Range tokens = tokens_of(owner), vectors = {0, tokens.size() * args_.row_vectors};
      Tensor<T>(round_.args.input + first_byte(tokens), vectors.end * sizeof(Vec))
          .template send<Operands::kLoads>(vectors, write_to(slot_of(owner).on(rank_)));
    }
    return barrier<Fabric>(round_, kEntry);
  }

  SYMHEAP_DEVICE auto to_own_slot() const {
    if constexpr (Fabric::kIsMulticast) {
      return Fabric::store(slot_of(rank_));
    } else {
      return write_to(slot_of(rank_).on(rank_));
    }
  }

  // `sink` indexes from the first of `tokens`.
  template <class Sink>
  SYMHEAP_DEVICE void normalize(Range tokens, Sink sink) const {
    const View terms =
        Operands::kStaged ? slot_of(rank_) : View{round_.args.inputs, first_byte(tokens)};
    const auto sums = Fabric::template load_reduce<T>(terms);
    // This rank gets its own rows as all others do.
    EpilogueArgs args = args_;
    args.norm_out = nullptr;
    const Run run(args, tokens);
    (void)Passes(args, run, {})
        .apply(ToSink<Sink>{sink, args.row_vectors},
               ByPlace<decltype(sums)>{sums, args.row_vectors, 0});
  }

  SYMHEAP_DEVICE void send_own_rows() const {
#pragma unroll 1
    for (u32 turn = 0;; ++turn) {
      const Range tokens = tokens_of(rank_, turn);
      if (tokens.size() == 0) return;
      normalize(tokens, Fabric::store(View{round_.args.outputs, first_byte(tokens)}));
    }
  }

  SYMHEAP_DEVICE const Vec* rows_of(u32 owner) const {
    return slot_of(owner).on(Fabric::kIsMulticast ? rank_ : owner);
  }

  // A thread takes a vector from several owners at once, which saves a trip to memory for each. The
  // output must not push the slots out of L2 while peers still read them.
  SYMHEAP_DEVICE void copy_rows() const {
    constexpr u32 kOwners = least(kRanks, kLoadsInFlight);
#pragma unroll 1
    for (u32 first = 0; first < kRanks; first += kOwners) {
#pragma unroll 1
      for (u32 i = threadIdx.x; i < args_.batch_rows * args_.row_vectors; i += blockDim.x) {
        const auto has = [&](u32 owner) {
          return owner < kRanks && i < tokens_of(owner).size() * args_.row_vectors;
        };
        Vec fetched[kOwners] = {};
#pragma unroll
        for (u32 k = 0; k < kOwners; ++k) {
          if (has(first + k)) fetched[k] = load_vec(rows_of(first + k) + i);
        }
#pragma unroll
        for (u32 k = 0; k < kOwners; ++k) {
          char* const to = args_.norm_out + first_byte(tokens_of(first + k));
          if (has(first + k)) stream_vec(to + i * sizeof(Vec), fetched[k]);
        }
      }
    }
  }

  SYMHEAP_DEVICE void deliver() const {
    if constexpr (kOnlyCopies<Quant>) {
      copy_rows();
    } else {
      const Quant quant(args_);
      // Each rank starts with another, so that all links are in use.
#pragma unroll 1
      for (u32 step = 0; step < kRanks; ++step) deliver_rows_of((rank_ + step) % kRanks, quant);
      if (round_.index == 0) quant.pad();
    }
  }

  SYMHEAP_DEVICE void deliver_rows_of(u32 owner, const Quant& quant) const {
    const auto rows = read_from(rows_of(owner));
    const Run run(args_, tokens_of(owner));
    Passes(args_, run, {}).deliver(quant, ByPlace<decltype(rows)>{rows, args_.row_vectors, 0});
  }

  const EpilogueArgs& args_;
  const Round& round_;
  const u32 rank_;
};

template <class T, class Fabric, class Operands, class Access, class Quant>
SYMHEAP_DEVICE void run_sharded(const FusedArgs& args) {
  const auto no_span = [](u32) { return Extent{}; };
  run_rounds(args, args.call, no_span, [&](const Round& round) {
    return ShardedRound<T, Fabric, Operands, Access, Quant>(args.epilogue, round).run();
  });
}

}  // namespace symheap
