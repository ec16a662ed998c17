// A barrier between the blocks with one index on all ranks.
//
// Each (phase, block, sender) has its own flag on every rank. The sender sets it to the round's
// token; the receiver polls only its own memory. Flags are never reset.
#pragma once

#include "prims/call.cuh"

namespace symheap {

SYMHEAP_DEVICE u32 flag_slot(Phase phase, u32 sender) {
  return (phase * kMaxBlocks + blockIdx.x) * kRanks + sender;
}

// A flag can also count the steps of a pipeline, in its top bits. Mirrored by kernels/src/abi.rs.
constexpr u32 kStepShift = 60, kFlagSteps = 16;

SYMHEAP_DEVICE u64 token_at(const Round& round, u32 step) {
  return round.token() + (u64(step) << kStepShift);
}

// For a phase that a round passes once for each of its chunks: which that is, and the site's tick.
struct Pass {
  u32 step = 0, tick = 0;
};

// Sets this block's flag for `phase` on all ranks.
template <class Fabric, Order kOrder>
SYMHEAP_DEVICE void signal(const Round& round, Phase phase, u32 step = 0) {
  const View flags = round.current(round.args.flags);
  const u32 slot = flag_slot(phase, round.args.rank);
  if (phase == kEntry && kRanks > 1 && round.drops_signal()) {
    for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) {
      if (peer != (round.args.rank + 1) % kRanks)
        store_flag<kOrder>(flags.on<u64>(peer, slot), token_at(round, step));
    }
  } else {
    Fabric::template signal<kOrder>(flags, slot, token_at(round, step));
  }
}

// Tells all ranks that this block has reached `phase`. With `kRelease`, whoever sees that also sees
// what the block has read and written. `kRelaxed` is for a block that has done neither yet: what
// earlier kernels wrote is already visible.
template <class Fabric, Order kOrder>
SYMHEAP_DEVICE void arrive(const Round& round, Phase phase, u32 step) {
  if (step == 0) round.delay_before(phase);
  if constexpr (kOrder == Order::kRelease) __syncthreads();
  signal<Fabric, kOrder>(round, phase, step);
}

// This thread waits until the flag of `sender` is this round's, at `pass` or later.
template <Order kOrder = Order::kAcquire>
[[nodiscard]] SYMHEAP_DEVICE bool wait_for_flag(const Round& round, Phase phase, u32 sender,
                                                Pass pass = {}) {
  const View flags = round.current(round.args.flags);
  const u64* flag = flags.on<u64>(round.args.rank, flag_slot(phase, sender));
  return wait_until(round.args.watch, round.site(phase, pass.tick), [&] {
    const u64 seen = load_flag<kOrder>(flag), ahead = seen - round.token();
    const bool arrived = ahead << (64 - kStepShift) == 0 && ahead >> kStepShift >= pass.step;
    return Poll{arrived, sender, token_at(round, pass.step), seen};
  });
}

// The block waits until all ranks have reached `phase`. All its threads get the same answer.
// `kRelaxed` is for a block that will read nothing of theirs.
template <class Fabric, Order kOrder = Order::kAcquire>
[[nodiscard]] SYMHEAP_DEVICE bool wait_for_all(const Round& round, Phase phase, Pass pass = {}) {
  bool arrived = true;
  for (u32 sender = threadIdx.x; sender < kRanks && arrived; sender += blockDim.x) {
    arrived = wait_for_flag<kOrder>(round, phase, sender, pass);
    if constexpr (kOrder == Order::kAcquire) Fabric::after_wait();
  }
  return __syncthreads_and(arrived);
}

template <class Fabric, Order kOrder = Order::kRelease>
[[nodiscard]] SYMHEAP_DEVICE bool barrier(const Round& round, Phase phase, Pass pass = {}) {
  arrive<Fabric, kOrder>(round, phase, pass.step);
  return wait_for_all<Fabric>(round, phase, pass);
}

}  // namespace symheap
