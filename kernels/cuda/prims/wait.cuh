// Bounded waits. Every spin on another rank goes through `wait_until`.
//
// A wait that lasts tells the host where it stands, so that the watchdog can say who waits for
// whom. One that expires poisons its communicator. Its caller must then return without publishing
// anything, or peers would finish with a wrong sum. Nothing traps, so the GPU stays usable.
//
// The structs are mirrored by kernels/src/abi.rs.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

constexpr u32 kMaxBlocks = 256;
constexpr u32 kRecordedCalls = 64;
constexpr u32 kMirroredCalls = 4;

// False only in a benchmark of what the recorder, the mismatch check and the deadlines cost.
constexpr bool kWatched = SYMHEAP_WATCHED;

// Where one of a block's threads is waiting.
struct alignas(32) Waiter {
  u64 place;  // 0 if nowhere
  u64 expected, seen;
};

// Host memory that the device maps, so that a rank that waits is seen without a CUDA call, which
// could block. Only slow paths write it: a kernel cannot end before such a store has crossed PCIe.
struct Status {
  u64 timeout_ns;  // the watchdog raises it while the awaited rank makes progress
  u64 abort;       // set by the host
  u64 expired;     // 1 + the block whose wait expired first
  u64 spare;
  u64 calls[kRecordedCalls][4];  // a waiting rank's copy of the latest in its device state
  Waiter waiters[kMaxBlocks];
};

// A communicator's own bookkeeping, in device memory.
struct DeviceState {
  u64 poison;                    // set once a wait has given up
  u64 accounted;                 // the time up to which waiting has been counted
  u64 started;                   // calls
  u32 tickets, spare;            // prims/tiles.cuh
  u64 calls[kRecordedCalls][4];  // the flight recorder: prims/call.cuh
  u64 finished[kMaxBlocks];      // calls that each block saw to their end, modulo 2^32
  // For each call, by its number modulo kRecordedCalls. The same time follows, for each peer.
  u64 waited_ns[kRecordedCalls + 1];
};

struct Watch {
  DeviceState* ledger;  // the name is part of the released interface
  Status* status;

  SYMHEAP_DEVICE DeviceState& state() const { return *ledger; }
};

// What a wait is for.
struct Site {
  u32 round, phase;
  u32 tick;  // of prims/rail.cuh's pipeline; 0 outside it
};

// Phases in which no collective of another rank is awaited.
constexpr u32 kOwnTransport = 12, kOwnBlocks = 13, kUserKernel = 14;

// One look at the awaited memory.
struct Poll {
  bool arrived;
  u32 peer;  // who is still missing: a rank of the domain, or the domain's size + another domain
  u64 expected, seen;
};

SYMHEAP_DEVICE Waiter& own_waiter(const Watch& watch) {
  return watch.status->waiters[blockIdx.x % kMaxBlocks];
}

SYMHEAP_DEVICE void mirror_latest_calls(const Watch& watch) {
  const u32 end = 4 * u32(load_flag<Order::kRelaxed>(&watch.state().started));
#pragma unroll 1
  for (u32 at = end - 4 * kMirroredCalls; at != end; ++at) {
    const u32 slot = at / 4 % kRecordedCalls, word = at % 4;
    store_flag<Order::kRelaxed>(&watch.status->calls[slot][word],
                                load_flag<Order::kRelaxed>(&watch.state().calls[slot][word]));
  }
}

// Each run of calls starts a golden angle further round, so that no rhythm keeps to a few slots.
SYMHEAP_DEVICE u32 slot_of_call(u32 call) {
  return (call + (call / kRecordedCalls * 0x9e3779b1u >> 26)) % kRecordedCalls;
}

// The slow path. `since` is 0 on a wait's first visit.
SYMHEAP_DEVICE bool should_give_up(const Watch& watch, Site site, const Poll& poll, u64& since) {
  DeviceState& state = watch.state();
  Status& status = *watch.status;

  Waiter& waiter = own_waiter(watch);
  store_flag<Order::kRelaxed>(&waiter.expected, poll.expected);
  store_flag<Order::kRelaxed>(&waiter.seen, poll.seen);
  store_flag<Order::kRelaxed>(
      &waiter.place, u64(site.round) << 32 | site.tick << 24 | (site.phase + 1) << 20 | poll.peer);

  // However many threads wait at once, each stretch of time is counted once.
  const u64 now = now_ns();
  if (since == 0) since = now;
  const u64 accounted = atomicMax(&state.accounted, now),
            start = accounted > since ? accounted : since;
  if (now > start) {
    atomicAdd(state.waited_ns + (kRecordedCalls + poll.peer), now - start);
    const u32 call = u32(load_flag<Order::kRelaxed>(&state.started)) - 1;
    atomicAdd(state.waited_ns + slot_of_call(call), now - start);
  }
  // One thread, at a call's first visit and then about once a millisecond.
  if (now >> 20 > accounted >> 20) mirror_latest_calls(watch);

  if (load_flag<Order::kRelaxed>(&state.poison) != 0) return true;
  if (load_flag<Order::kRelaxed>(&status.abort) == 0 &&
      now - since < load_flag<Order::kRelaxed>(&status.timeout_ns)) {
    return false;
  }
  if (atomicCAS(&state.poison, u64(0), u64(1)) == 0) {
    store_flag<Order::kRelease>(&status.expired, 1 + blockIdx.x % kMaxBlocks);
  }
  return true;
}

// Repeats `has_arrived` until it holds. False if the deadline passed or the job was aborted.
// `describe` gives the last look as a `Poll`; only the slow path needs that.
template <class HasArrived, class Describe>
[[nodiscard]] SYMHEAP_DEVICE bool wait_until(const Watch& watch, Site site, HasArrived has_arrived,
                                             Describe describe) {
  u64 since = 0;
  for (u32 spins = 1; !has_arrived(); ++spins) {
    spin_hint(spins);
    if constexpr (kWatched) {
      if (is_check_due(spins) && should_give_up(watch, site, describe(), since)) return false;
    } else if (spins == 1 << 24) {
      return false;
    }
  }
  if (since != 0) store_flag<Order::kRelaxed>(&own_waiter(watch).place, 0);
  return true;
}

// The same, where `look` gives a `Poll` each time.
template <class Look>
[[nodiscard]] SYMHEAP_DEVICE bool wait_until(const Watch& watch, Site site, Look look) {
  Poll poll;
  return wait_until(watch, site, [&] { return (poll = look()).arrived; }, [&] { return poll; });
}

// Keeps this thread busy for `duration_ns`, or until `stop` returns true.
template <class Stop>
SYMHEAP_DEVICE void idle_for(u64 duration_ns, Stop stop) {
  const u64 start = now_ns();
  for (u32 spins = 1; now_ns() - start < duration_ns && !stop(); ++spins) spin_hint(spins);
}

}  // namespace symheap
