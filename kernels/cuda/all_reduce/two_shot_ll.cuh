// Two-shot with flag-in-data: two traversals and no barrier, for medium messages.
//
//   1. Post each line of the input to the inbox of the rank to which it is dealt.
//   2. Poll the W copies of the own lines, and post their sum to the second half of every inbox.
//      A thread whose wait has expired posts nothing.
//   3. Poll that half, and copy it to the output.
//
// Peers touch only the inbox, so any buffer serves. In place is safe: a sum arrives only after this
// rank's term of it was read. prims/inbox.cuh says when a slot is reused.
#pragma once

#include "prims/inbox.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

// Step 1's route: within a group of W lines, the sender's place replaces the owner's.
struct ToOwner {
  u32 rank, i;
  SYMHEAP_DEVICE u32 index() const { return i + 8 * (rank - dealt_to(i)); }
  SYMHEAP_DEVICE void post(View slot, const Vec& v) const {
    store_vec_relaxed(slot.on(dealt_to(i)), v);
  }
};

template <class T, class Fabric, class Scope, class Output>
SYMHEAP_DEVICE bool two_shot_ll(const Round& round, const Output& output) {
  Inbox<Fabric, Scope::kCrossesNetwork> inbox(round);
  Outbox<T, ToOwner>::template send_rest<4>(round, inbox.view());

  round.delay_before(kExit);
  const Range shard = dealt_range(round.args.rank, round.span().end);
  const auto broadcast = Fabric::post(inbox.view().skip(round.args.span));
  const auto everywhere = into([&](u32 i, const Vec& sum) {
    if (inbox.ok()) broadcast(dealt_index(round.args.rank, i), sum);
  });
  if (!Scope::template sum<T>(round, shard, everywhere, inbox.template sums<T>())) return false;

  output.receive(round.span(), inbox.gathered(round.args.span));
  return inbox.finish_round();
}

}  // namespace symheap
