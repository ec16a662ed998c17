// All-gather through the workspace, for any operands and any number of domains.
//
//   1. Copy the span to the staging area. Across domains, first gather along the rail, and then
//      copy every domain's part there: only the GPU that a NIC wrote to is sure to see that data.
//   2. Pass a barrier whose release covers that.
//   3. Copy every part from every rank of the domain to the output.
//
// Across domains these steps run for each chunk, while later chunks are on the network. A rank that
// is alone in its domain needs no staging.
//
// The parts are reused two epochs later. In place is safe: the own slice gets its own bytes again.
#pragma once

#include "prims/barrier.cuh"
#include "prims/multicast.cuh"
#include "prims/rail_batch.cuh"
#include "prims/scope.cuh"
#include "prims/slices.cuh"

namespace symheap {

// Step 3, as one loop over all members, so that short spans have all their loads in flight
// together.
SYMHEAP_DEVICE void pull_parts(const Slices& slices, View parts) {
  const u32 length = slices.vectors();
  const auto load = [&](u32 n) {
    const u32 member = n / length;
    return load_vec(parts.on(member % kRanks, member / kRanks * length + n % length));
  };
  transform({0, slices.args.domains * kRanks * length}, loaded<4>(load), to_output(slices));
}

SYMHEAP_DEVICE void gather_by_pull(OneDomain, const BatchArgs& args) {
  run_staged_batch(args, [&](const Round& round, const Slices& slices) {
    const View parts = round.scratch(round.args.staging);
    slices.own<Byte>(slices.segment.input)
        .send<4>({0, slices.vectors()}, write_to(parts.on(round.args.rank)));
    if (!barrier<Unicast>(round, kEntry)) return false;
    pull_parts(slices, parts);
    return true;
  });
}

SYMHEAP_DEVICE void gather_by_pull(AcrossDomains, const BatchArgs& args) {
  using Chunk = RailChunk<Byte>;
  const auto produce = [](const Chunk& chunk, const Slices& slices, View) {
    slices.own<Byte>(slices.segment.input).send<4>({0, slices.vectors()}, StoreTo<Chunk>{chunk});
    if (chunk.number == 0) chunk.round.delay_before(kEntry);
    return true;
  };
  const auto deliver = [](const Chunk& chunk, const Slices& slices, View parts) {
    const Round& round = chunk.round;
    if constexpr (kRanks == 1) {
      if (chunk.number == 0) round.delay_before(kExit);
      transform(chunk.range, chunk.result(), to_output(slices));
    } else {
      transform(chunk.range, chunk.result(), write_to(parts.on(round.args.rank)));
      const Pass pass = {chunk.number, chunk.number + round.args.flow.stages};
      if (!barrier<Unicast>(round, kExit, pass)) return false;
      pull_parts(slices, parts);
    }
    return true;
  };
  run_batch_on_rail<Byte>(args, args.domains, true, produce, deliver);
}

template <class Scope>
SYMHEAP_DEVICE void gather_by_pull(const BatchArgs& args) {
  gather_by_pull(Scope{}, args);
}

}  // namespace symheap
