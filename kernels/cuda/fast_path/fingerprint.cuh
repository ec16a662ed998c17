// prims/inbox.cuh's fingerprint exchange. Each of the grid's last threads makes it with one rank,
// and looks for the answer whenever it polls for data, so that the wait takes no time of its own.
#pragma once

#include "prims/barrier.cuh"

namespace symheap {

class FingerprintExchange {
 public:
  SYMHEAP_DEVICE explicit FingerprintExchange(const Round& round) : round_(round) {}

  SYMHEAP_DEVICE void send() const {
    if (peer() < kRanks)
      store_flag<Order::kRelaxed>(flag(peer(), round_.args.rank), round_.token());
  }

  SYMHEAP_DEVICE void poll() {
    if (peer() < kRanks) seen_ = load_flag<Order::kRelaxed>(flag(round_.args.rank, peer()));
  }

  // The whole block calls it, after `poll`.
  [[nodiscard]] SYMHEAP_DEVICE bool wait() const {
    return !block_takes_part() ||
           __syncthreads_and(peer() >= kRanks || seen_ == round_.token() ||
                             wait_for_flag<Order::kRelaxed>(round_, kEntry, peer()));
  }

 private:
  static SYMHEAP_DEVICE bool block_takes_part() { return kWatched && blockIdx.x + 1 == gridDim.x; }
  static SYMHEAP_DEVICE u32 peer() {
    return block_takes_part() ? blockDim.x - 1 - threadIdx.x : kRanks;
  }

  SYMHEAP_DEVICE u64* flag(u32 rank, u32 sender) const {
    return round_.current(round_.args.flags).on<u64>(rank, flag_slot(kEntry, sender));
  }

  const Round& round_;
  u64 seen_ = 0;
};

}  // namespace symheap
