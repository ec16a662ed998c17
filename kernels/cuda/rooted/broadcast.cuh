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

// Gives `sink` the vectors of `range` that `load` reads in the root's domain.
template <class Scope, class Load, class Sink>
[[nodiscard]] SYMHEAP_DEVICE bool relay(const Round& round, u32 root, Range range, Load load,
                                        Sink sink) {
  const auto own = loaded<4>([=](u32 i) { return root == kElsewhere ? Vec{} : load(i); });
  return Scope::template sum<Reduce<Plus, Integer<u32>>>(round, range, into(sink), from(own));
}

// The root's output needs no copy of its input.
SYMHEAP_DEVICE bool is_written(const Round& round, u32 rank, u32 root) {
  return rank != root || round.args.input != round.args.output;
}

template <class Scope>
SYMHEAP_DEVICE bool broadcast(const Round& round, u32 root, const Direct<Byte>& operands) {
  if (!operands.enter<Unicast>()) return false;
  const CallArgs& args = round.args;
  const auto from_root = [=](View inputs) {
    return [=](u32 i) { return load_vec(inputs.on(root, i)); };
  };
  const auto to_all = [&](View outputs) {
    return [&round, root, outputs](u32 i, const Vec& v) {
#pragma unroll 8
      for (u32 peer = 0; peer < kRanks; ++peer) {
        if (is_written(round, peer, root)) store_vec(outputs.on(peer, i), v);
      }
    };
  };
  if (Scope::kCrossesNetwork || !may_draw_tiles(args)) {
    const Range shard = round.shard(args.rank);
    if (!relay<Scope>(round, root, shard, from_root(operands.inputs()), to_all(operands.outputs())))
      return false;
  } else if (round.index == 0) {
    transform_tiles(
        args, args.bytes / sizeof(Vec),
        [&](u64 first) { return loaded<2>(from_root(View{args.inputs}.skip(first))); },
        [&](u64 first) { return to_all(View{args.outputs}.skip(first)); });
  }
  return barrier<Unicast>(round, kExit);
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
    if (!relay<Scope>(round, root, dealt_range(rank, round.span().end), load, keep)) return false;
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
