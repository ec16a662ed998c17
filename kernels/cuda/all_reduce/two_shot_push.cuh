// Two-shot by stores alone: the sum is local, so it is ordered even when multicast spreads it.
//
//   1. Write each shard of the input to its owner's staging area, which was last used two epochs
//      ago. Pass the entry barrier; it also says that outputs may be overwritten.
//   2. Sum the W copies of the own shard, and store the result to all ranks' outputs.
//   3. Pass the exit barrier, whose release covers step 2. If staged, copy the result out.
//
// Only the output has to be visible to peers. In place is safe: step 1 has read the whole span.
#pragma once

#include "all_reduce/operands.cuh"
#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

template <class T, class Fabric, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool two_shot_push(const Round& round, const Output& output) {
  const Operands operands{round};
  const View slots = round.scratch(round.args.staging);
  const auto store = [](Vec* to, const Vec& v) { store_vec(to, v); };
  round.input<T>().send(round.span(), scatter_to(round, slots, store));
  if (!barrier<Fabric>(round, kEntry)) return false;

  const Range shard = round.shard(round.args.rank), whole = operands.whole(shard);
  const auto sums = summed<T, kRanks>([&](u32 sender, u32 i) {
    return load_vec(slots.on(round.args.rank, slot_index(sender, i - shard.begin)));
  });
  const auto everywhere = into(Fabric::store(operands.outputs()));
  if (!Scope::template sum<T>(round, whole, everywhere, from(sums))) return false;
  if (shard.holds(whole.end) && threadIdx.x == 0) {
    operands.store_tail(whole.end, sums.finish(whole.end, sums.fetch(whole.end)));
  }

  if (!barrier<Fabric>(round, kExit)) return false;
  operands.collect(output);
  return true;
}

}  // namespace symheap
