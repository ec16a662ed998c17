// Reduce: each rank reduces its own shard, and writes it to the root.
//
//   1. Publish the input and pass the entry barrier. It also says that outputs may be overwritten.
//   2. Reduce the own shard over all ranks, and store it to the root. Across domains every
//      rail runs an all-reduce, of which only the root's domain keeps the result.
//   3. Pass the exit barrier, whose release covers step 2. If staged, the root copies out.
//
// Direct operands are whole vectors. One thread reads and then writes each, so in place is safe.
#pragma once

#include "rooted/root.cuh"

namespace symheap {

template <class T, class Scope, class Operands>
SYMHEAP_DEVICE bool reduce(const Round& round, u32 root) {
  const Operands operands{round};
  if (!operands.template enter<Unicast>()) return false;

  const auto results = [](View inputs) { return Unicast::load_reduce<T>(inputs); };
  const auto to_root = [=](View outputs) {
    return [=](u32 i, const Vec& v) {
      if (root != kElsewhere) store_vec(outputs.on(root, i), v);
    };
  };
  if (!move_shard<T, Scope>(round, operands, results, to_root)) return false;

  if (!barrier<Unicast>(round, kExit)) return false;
  if (round.args.rank == root) operands.collect(round.output<T>());
  return true;
}

}  // namespace symheap
