// Broadcast: each rank takes a shard from the root, and passes it on to all.
//
// On the callers' own buffers, which are whole vectors:
//   1. Pass the entry barrier, which says that outputs may be overwritten.
//   2. Read the own shard of the root's input, and store it to all ranks' outputs.
//   3. Pass the exit barrier. Its release covers step 2, so the output is whole and the input free.
//
// Through the workspace, which is reused two epochs later:
//   1. The root writes each line to the rank to which it is dealt. A barrier's release covers that.
//   2. Every rank reads all lines from their owners.
//
// Across domains, the shards pass along the rails as a sum of integers to which the other domains
// add zero. Staged lines then need a second barrier before they are read.
#pragma once

#include "prims/reduce.cuh"
#include "rooted/root.cuh"

namespace symheap {

// What the rails carry.
using RelayedWords = Reduce<Plus, Integer<u32>>;

// A source: what `load` reads in the root's domain, and zeros in the others.
template <u32 kLoads, class Scope, class Load>
SYMHEAP_DEVICE auto from_root_domain(u32 root, Load load) {
  return loaded<kLoads>(
      [=](u32 i) { return Scope::kCrossesNetwork && root == kElsewhere ? Vec{} : load(i); });
}

// The root's output needs no copy of its input.
SYMHEAP_DEVICE bool is_written(const Round& round, u32 rank, u32 root) {
  return rank != root || round.args.input != round.args.output;
}

template <class Scope>
SYMHEAP_DEVICE bool broadcast(const Round& round, u32 root, const Direct<Byte>& operands) {
  if (!operands.enter<Unicast>()) return false;
  const auto from_root = [=](View inputs) {
    const auto load = [=](u32 i) { return load_vec(inputs.on(root, i)); };
    return from_root_domain<Scope::kCrossesNetwork ? 4 : 2, Scope>(root, load);
  };
  const auto to_all = [&](View outputs) {
    return [&round, root, outputs](u32 i, const Vec& v) {
#pragma unroll 8
      for (u32 peer = 0; peer < kRanks; ++peer) {
        if (is_written(round, peer, root)) store_vec(outputs.on(peer, i), v);
      }
    };
  };
  return move_shard<RelayedWords, Scope>(round, operands, from_root, to_all) &&
         barrier<Unicast>(round, kExit);
}

template <class Scope>
SYMHEAP_DEVICE bool broadcast(const Round& round, u32 root, const Staged<Byte>& operands) {
  const u32 rank = round.args.rank;
  const View lines = operands.inputs();
  if (rank == root) {
    round.input<Byte>().send<4>(
        round.span(), [=](u32 i, const Vec& v) { store_vec(lines.on(dealt_to(i), i), v); });
  }
  if (!barrier<Unicast>(round, kEntry)) return false;

  if constexpr (Scope::kCrossesNetwork) {
    const auto load = [=](u32 i) { return load_vec(lines.on(rank, dealt_index(rank, i))); };
    const auto keep = [=](u32 i, const Vec& v) {
      store_vec(lines.on(rank, dealt_index(rank, i)), v);
    };
    const auto own = from(from_root_domain<4, Scope>(root, load));
    const Range range = dealt_range(rank, round.span().end);
    if (!Scope::template sum<RelayedWords>(round, range, into(keep), own)) return false;
    if (!barrier<Unicast>(round, kExit)) return false;
  } else {
    round.delay_before(kExit);
  }
  if (is_written(round, rank, root)) {
    const auto from_owner = [=](u32 i) { return load_vec(lines.on(dealt_to(i), i)); };
    round.output<Byte>().receive(round.span(), loaded<4>(from_owner));
  }
  return true;
}

template <class Scope, class Operands>
SYMHEAP_DEVICE bool broadcast(const Round& round, u32 root) {
  return broadcast<Scope>(round, root, Operands{round});
}

}  // namespace symheap
