// Two-shot with flag-in-data: two traversals and no barrier, for medium messages.
//
//   1. Post each shard of the input to its owner's inbox.
//   2. Poll the W copies of the own shard, and post their sum to the second half of every inbox.
//      A thread whose wait has expired posts nothing.
//   3. Poll that half, and copy it to the output.
//
// Peers touch only the inbox, so any buffer serves. In place is safe: a sum arrives only after this
// rank's term of it was read. prims/inbox.cuh says when a slot is reused.
#pragma once

#include "all_reduce/operands.cuh"
#include "all_reduce/scope.cuh"
#include "prims/inbox.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Fabric, class Scope, class Output>
SYMHEAP_DEVICE bool two_shot_ll(const Round& round, const Output& output) {
  Inbox<Fabric, Scope::kCrossesNetwork> inbox(round);
  const auto post = [](Vec* to, const Vec& v) { store_vec_relaxed(to, v); };
  round.input<T>().send(round.span(), never_empty(scatter_to(round, inbox.view(), post)));

  round.delay_before(kExit);
  const Range shard = round.shard(round.args.rank);
  const auto broadcast = Fabric::post(inbox.view().skip(round.args.span));
  const auto everywhere = into([&](u32 i, const Vec& sum) {
    if (inbox.ok()) broadcast(i, sum);
  });
  if (!Scope::template sum<T>(round, shard, everywhere, inbox.template sums<T>(shard)))
    return false;

  output.receive(round.span(), inbox.gathered(round.args.span));
  return inbox.finish_round();
}

}  // namespace symheap
