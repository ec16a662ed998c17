// Waits for this rank's own transport, which is usually a thread on the host and can stall like a
// peer.
#pragma once

#include "prims/call.cuh"

namespace symheap {

// This thread has the transport run `errand`. False if the deadline passed or the job was aborted.
[[nodiscard]] SYMHEAP_DEVICE bool wait_for_transport(const Watch& watch, Site site, u32 rank,
                                                     Errand errand) {
  const u64 ticket = start_errand(errand);
  return wait_until(
      watch, site, [&] { return is_done(errand, ticket); },
      [&] { return Poll{false, rank, ticket, 0}; });
}

[[nodiscard]] SYMHEAP_DEVICE bool wait_for_transport(const Round& round, Errand errand) {
  return wait_for_transport(round.args.watch, {round.index, kOwnTransport, 0}, round.args.rank,
                            errand);
}

}  // namespace symheap
