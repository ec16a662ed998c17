// One-shot: every rank reads and sums every input. One hop, but W times the traffic.
//
//   1. Publish the input and pass the entry barrier. Its acquire covers the reads of step 2.
//   2. Sum the span over all ranks into the local output.
//   3. On the caller's buffers, pass the exit barrier: the caller may overwrite its input as soon
//      as the kernel ends. A staged copy needs none, being reused only two epochs later.
//
// In place, step 2 would overwrite what peers are still reading, so the plan stages such a call.
#pragma once

#include "all_reduce/operands.cuh"
#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

// Step 2 with plain loads. one_shot_tma.cuh has another way.
template <class T, class Fabric>
struct LoadReduce {
  template <class Destination>
  static SYMHEAP_DEVICE bool sum(const Round&, Range range, View inputs, const Destination& to) {
    to.receive(range, Fabric::template load_reduce<T>(inputs));
    return true;
  }
};

template <class T, class Fabric, class Scope, class Operands, class Reducer = LoadReduce<T, Fabric>,
          class Output>
SYMHEAP_DEVICE bool one_shot(const Round& round, const Output& output) {
  const Operands operands{round};
  if (!operands.template enter<Fabric>()) return false;

  // A staged round has no exit barrier to be late for, so its straggler reads late instead.
  if constexpr (Operands::kStaged) round.delay_before(kExit);
  const Range range = operands.whole(round.span());
  const auto produce = [&](Range chunk, const auto& to) {
    return Reducer::sum(round, chunk, operands.inputs(), to);
  };
  if (!Scope::template sum<T>(round, range, output, produce)) return false;
  operands.reduce_tail(round.span(), StoreTo<Output>{output});

  return Operands::kStaged || barrier<Fabric>(round, kExit);
}

}  // namespace symheap
