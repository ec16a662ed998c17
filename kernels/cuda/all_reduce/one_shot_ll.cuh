// One-shot with flag-in-data: the lowest latency, one traversal and no barrier.
//
//   1. Post the input into this rank's slot of every rank's inbox.
//   2. Poll the W local slots, and sum them into the output.
//
// Peers touch only the inbox, so any buffer serves. In place is safe: an element is overwritten
// only after this rank's own copy of it has arrived. prims/inbox.cuh says when a slot is reused.
#pragma once

#include "all_reduce/scope.cuh"
#include "prims/inbox.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Fabric, class Scope, class Output>
SYMHEAP_DEVICE bool one_shot_ll(const Round& round, const Output& output) {
  Inbox<Fabric, Scope::kCrossesNetwork> inbox(round);
  const auto post = never_empty(Fabric::post(inbox.view()));
  // Each load feeds W stores, so few loads in flight are enough.
  round.input<T>().template send<2>(
      round.span(), [&](u32 i, const Vec& v) { post(slot_index(round.args.rank, i), v); });

  round.delay_before(kExit);
  const auto sums = inbox.template sums<T>(round.span());
  if (!Scope::template sum<T>(round, round.span(), output, sums)) return false;
  return inbox.finish_round();
}

}  // namespace symheap
