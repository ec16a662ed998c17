// Bounded waits. Every spin on another rank goes through `wait_until`.
//
// A wait that expires records where it stood and poisons its communicator. Its caller must then
// return without publishing anything, or peers would finish with a wrong sum. Nothing traps, so the
// GPU stays usable.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

// Host memory that the device maps. Only a wait's slow path touches it.
struct Status {
  u64 timeout_ns;
  u64 abort;    // set by the host
  u64 expired;  // set by the device, after the fields below
  u64 call, phase, peer, block, expected, seen;
};

struct Watch {
  u64* poison;  // in device memory: 0, or 1 + the number of the call that failed
  Status* status;
};

// What a wait is for.
struct Site {
  u64 call;
  u32 phase;
};

// One look at the awaited memory.
struct Poll {
  bool arrived;
  u32 peer;  // the rank that is still missing
  u64 expected, seen;
};

// The slow path. `since` is 0 on a wait's first visit.
SYMHEAP_DEVICE bool should_give_up(const Watch& watch, Site site, const Poll& poll, u64& since) {
  if (load_flag<Order::kRelaxed>(watch.poison) != 0) return true;
  Status& status = *watch.status;
  const u64 now = now_ns();
  if (since == 0) since = now;
  if (load_flag<Order::kRelaxed>(&status.abort) == 0 &&
      now - since < load_flag<Order::kRelaxed>(&status.timeout_ns)) {
    return false;
  }
  if (atomicCAS(watch.poison, u64(0), site.call + 1) == 0) {
    status.call = site.call;
    status.phase = site.phase;
    status.peer = poll.peer;
    status.block = blockIdx.x;
    status.expected = poll.expected;
    status.seen = poll.seen;
    store_flag<Order::kRelease>(&status.expired, 1);
  }
  return true;
}

// Repeats `look` until it has arrived. False if the deadline passed or the job was aborted.
template <class Look>
[[nodiscard]] SYMHEAP_DEVICE bool wait_until(const Watch& watch, Site site, Look look) {
  u64 since = 0;
  for (u32 spins = 1;; ++spins) {
    const Poll poll = look();
    if (poll.arrived) return true;
    spin_hint(spins);
    if (spins % kSpinsPerCheck == 0 && should_give_up(watch, site, poll, since)) return false;
  }
}

// Keeps this thread busy for `duration_ns`, or until `stop` returns true.
template <class Stop>
SYMHEAP_DEVICE void idle_for(u64 duration_ns, Stop stop) {
  const u64 start = now_ns();
  for (u32 spins = 1; now_ns() - start < duration_ns && !stop(); ++spins) spin_hint(spins);
}

}  // namespace symheap
