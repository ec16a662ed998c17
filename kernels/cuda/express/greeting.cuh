// prims/inbox.cuh's greeting. Each of the grid's last threads exchanges it with one rank, and looks
// for the answer whenever it polls for data, so that hearing it takes no time of its own.
#pragma once

#include "prims/barrier.cuh"

namespace symheap {

class Greeting {
 public:
  SYMHEAP_DEVICE explicit Greeting(const Round& round) : round_(round) {}

  SYMHEAP_DEVICE void send() const {
    if (peer() < kRanks)
      store_flag<Order::kRelaxed>(flag(peer(), round_.args.rank), round_.token());
  }

  SYMHEAP_DEVICE void look() {
    if (peer() < kRanks) seen_ = load_flag<Order::kRelaxed>(flag(round_.args.rank, peer()));
  }

  // The whole block calls it, after `look`.
  [[nodiscard]] SYMHEAP_DEVICE bool hear() const {
    return !block_greets() ||
           __syncthreads_and(peer() >= kRanks || seen_ == round_.token() ||
                             wait_for_flag<Order::kRelaxed>(round_, kEntry, peer()));
  }

 private:
  static SYMHEAP_DEVICE bool block_greets() { return kWatched && blockIdx.x + 1 == gridDim.x; }
  static SYMHEAP_DEVICE u32 peer() {
    return block_greets() ? blockDim.x - 1 - threadIdx.x : kRanks;
  }

  SYMHEAP_DEVICE u64* flag(u32 rank, u32 sender) const {
    return round_.current(round_.args.flags).on<u64>(rank, flag_slot(kEntry, sender));
  }

  const Round& round_;
  u64 seen_ = 0;
};

}  // namespace symheap
