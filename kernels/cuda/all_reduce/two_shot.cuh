// Two-shot: each rank reduces its own shard and writes it to every rank. The least traffic.
//
//   1. Publish the input and pass the entry barrier. It also says that outputs may be overwritten.
//   2. Sum the own shard over all ranks, and store it to all ranks' outputs. One thread reads and
//      then writes each vector, and no other rank touches it, so this is safe in place.
//   3. Pass the exit barrier. Its release covers step 2, so the output is whole and the input free.
//   4. If staged, copy the result out. The copy is reused two epochs later.
#pragma once

#include "all_reduce/operands.cuh"
#include "all_reduce/scope.cuh"
#include "prims/barrier.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Fabric, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool two_shot(const Round& round, const Output& output) {
  const Operands operands{round};
  if (!operands.template enter<Fabric>()) return false;

  const Range shard = round.shard(round.args.rank), whole = operands.whole(shard);
  const auto sums = from(whole, Fabric::template load_reduce<T>(operands.inputs()));
  if (!Scope::template sum<T>(round, whole, into(Fabric::store(operands.outputs())), sums))
    return false;
  operands.reduce_tail(shard, [&](u32 i, const Vec& sum) { operands.store_tail(i, sum); });

  if (!barrier<Fabric>(round, kExit)) return false;
  operands.collect(output);
  return true;
}

}  // namespace symheap
