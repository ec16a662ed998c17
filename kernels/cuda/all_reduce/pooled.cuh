// Operands in the heap, each rank's at a place of its own.
//
// Beside its entry flag, a block posts where its rank's operands are to every rank's inbox, as
// prims/inbox.cuh says. It keeps what it hears in shared memory, from byte `kSharedStart` on.
#pragma once

#include "all_reduce/operands.cuh"
#include "prims/inbox.cuh"

namespace symheap {

template <u32 kSharedStart>
class Announced {
 public:
  static SYMHEAP_DEVICE const Window& inputs(const CallArgs&) { return windows()[0]; }
  static SYMHEAP_DEVICE const Window& outputs(const CallArgs&) { return windows()[1]; }

  template <class Fabric>
  [[nodiscard]] static SYMHEAP_DEVICE bool enter(const Round& round) {
    const CallArgs& args = round.args;
    const View slots = round.current(args.inbox).skip(blockIdx.x * kRanks);
    // The last threads deal with these, while the first deal with the flags.
    const u32 first = blockDim.x - 1 - threadIdx.x;
    for (u32 peer = first; peer < kRanks; peer += blockDim.x)
      store_vec_relaxed(slots.on(peer, args.rank), announcement(args));
    arrive<Fabric, Order::kRelaxed>(round, kEntry, 0);

    bool have_come = true;
    for (u32 peer = first; peer < kRanks && have_come; peer += blockDim.x) {
      const auto slot = [&](u32) { return InboxSlot{true, peer, slots.on(args.rank, peer)}; };
      Vec heard[1];
      have_come = receive(round, kEntry, heard, slot, [] {});
      make_empty<1>(slot);
      for (u32 side = 0; side < 2; ++side) {
        const u64 place = u64(heard[0].word[2 * side + 1]) << 32 | heard[0].word[2 * side];
        windows()[side].peers[peer] = args.workspace.peers[peer] + (place - kBias);
      }
    }
    // Only a rank's flag shows that it is in the same call, and so that these are places at all.
    const bool have_entered = wait_for_all<Fabric>(round, kEntry);
    return __syncthreads_and(have_come) && have_entered;
  }

 private:
  // Places count from the workspace, plus this. It is more than any heap, so none looks empty.
  static constexpr u64 kBias = u64(1) << 41;

  static SYMHEAP_DEVICE Window* windows() {
    return reinterpret_cast<Window*>(&shared_memory<char>() + kSharedStart);
  }

  // An epilogue's output is not in the heap, and no peer uses its place.
  static SYMHEAP_DEVICE Vec announcement(const CallArgs& args) {
    const auto place = [&](const char* operand) {
      return reinterpret_cast<u64>(operand) -
             reinterpret_cast<u64>(args.workspace.peers[args.rank]) + kBias;
    };
    const u64 input = place(args.input), output = place(args.output);
    return never_empty({u32(input), u32(input >> 32), u32(output), u32(output >> 32)});
  }
};

}  // namespace symheap
