// The fingerprint exchange, for protocols that have no barrier.
//
// Their data alone could not tell that ranks disagree about a call, and an empty call would hear
// from nobody. So in a call's first round each rank sets its entry flag on all ranks, beside the
// data, and waits for theirs before it ends. The flags order no memory, so they are relaxed.
//
// The two classes set and await the same flags, so ranks need not agree on which they use.
#pragma once

#include "prims/barrier.cuh"

namespace symheap {

// Within a domain only the last block takes part, which the plan keeps free of data if it can.
template <bool kCrossesNetwork = false>
SYMHEAP_DEVICE bool block_exchanges_fingerprints() {
  return kWatched && (kCrossesNetwork || blockIdx.x + 1 == gridDim.x);
}

// The whole block calls both functions, in every round.
template <class Fabric, bool kCrossesNetwork>
class FingerprintExchange {
 public:
  static SYMHEAP_DEVICE void send(const Round& round) {
    if (is_due(round)) signal<Fabric, Order::kRelaxed>(round, kEntry);
  }

  [[nodiscard]] static SYMHEAP_DEVICE bool wait(const Round& round) {
    return !is_due(round) || wait_for_all<Fabric, Order::kRelaxed>(round, kEntry);
  }

 private:
  static SYMHEAP_DEVICE bool is_due(const Round& round) {
    return round.index == 0 && block_exchanges_fingerprints<kCrossesNetwork>();
  }
};

// For the fast path. Each of the grid's last threads deals with one rank, and looks for its flag
// whenever it polls for data, so that the wait takes no time of its own.
template <bool kCrossesNetwork>
class PolledFingerprints {
 public:
  SYMHEAP_DEVICE explicit PolledFingerprints(const Round& round) : round_(round) {}

  static SYMHEAP_DEVICE bool have_threads() { return kRanks <= kWarpLanes || kRanks <= blockDim.x; }

  SYMHEAP_DEVICE void send() const {
    if (peer() < kRanks)
      store_flag<Order::kRelaxed>(flag(peer(), round_.args.rank), round_.token());
  }

  SYMHEAP_DEVICE void poll() {
    if (peer() < kRanks) seen_ = load_flag<Order::kRelaxed>(flag(round_.args.rank, peer()));
  }

  // After `poll`. False in a thread whose flag has not come.
  [[nodiscard]] SYMHEAP_DEVICE bool wait_for_own() const {
    return peer() >= kRanks || seen_ == round_.token() ||
           wait_for_flag<Order::kRelaxed>(round_, kEntry, peer());
  }

  // The same for the whole block.
  [[nodiscard]] SYMHEAP_DEVICE bool wait() const {
    return !block_exchanges_fingerprints<kCrossesNetwork>() || __syncthreads_and(wait_for_own());
  }

 private:
  static SYMHEAP_DEVICE u32 peer() {
    const bool takes_part = kRanks > 1 && block_exchanges_fingerprints<kCrossesNetwork>();
    return takes_part ? blockDim.x - 1 - threadIdx.x : kRanks;
  }

  SYMHEAP_DEVICE u64* flag(u32 receiver, u32 sender) const {
    return round_.current(round_.args.flags).on<u64>(receiver, flag_slot(kEntry, sender));
  }

  const Round& round_;
  u64 seen_ = 0;
};

}  // namespace symheap
