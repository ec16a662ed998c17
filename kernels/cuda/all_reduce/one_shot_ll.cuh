// One-shot with flag-in-data: the lowest latency, one traversal and no barrier.
//
//   1. Post the input into this rank's slot of every rank's inbox.
//   2. Poll the W local slots, and sum them into the output.
//
// Peers touch only the inbox, so any buffer serves. In place is safe: an element is overwritten
// only after this rank's own copy of it has arrived. prims/inbox.cuh says when a slot is reused.
#pragma once

#include "prims/inbox.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

// Step 1's route.
template <class Fabric>
struct ToAll {
  u32 rank, i;
  SYMHEAP_DEVICE u32 index() const { return dealt_index(rank, i); }
  SYMHEAP_DEVICE void post(View slot, const Vec& v) const { Fabric::post(slot)(0, v); }
};

template <class T, class Fabric, class Scope, class Output>
SYMHEAP_DEVICE bool one_shot_ll(const Round& round, const Output& output) {
  Inbox<Fabric, Scope::kCrossesNetwork> inbox(round);
  // Each load feeds W stores, so few loads in flight are enough.
  Outbox<T, ToAll<Fabric>>::template send_rest<2>(round, inbox.view());

  round.delay_before(kExit);
  const auto sums = inbox.template sums<T>();
  if (!Scope::template sum<T>(round, round.span(), output, sums)) return false;
  return inbox.finish_round();
}

}  // namespace symheap
