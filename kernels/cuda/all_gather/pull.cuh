// All-gather through the workspace, for any operands and any number of domains.
//
//   1. Copy the span to the staging area. Across domains, first gather along the rail, and then
//      copy every domain's part there: only the GPU that a NIC wrote to is sure to see that data.
//   2. Pass a barrier whose release covers that.
//   3. Copy every part from every rank of the domain to the output.
//
// The parts are reused two epochs later. In place is safe: the own slice gets its own bytes again.
#pragma once

#include "prims/barrier.cuh"
#include "prims/batch.cuh"
#include "prims/multicast.cuh"
#include "prims/scope.cuh"

namespace symheap {

template <class Scope>
SYMHEAP_DEVICE void gather_by_pull(const BatchArgs& args) {
  run_staged_batch(args, [&](const Round& round, const Slices& slices) {
    const u32 length = slices.vectors();
    const View parts = round.scratch(round.args.staging);
    const Tensor<Byte> input = slices.own<Byte>(slices.segment.input);
    if constexpr (Scope::kCrossesNetwork) {
      const Range all = {0, args.domains * length};
      const Rail<Byte> rail(round, all);
      input.send<4>({0, length}, StoreTo<Rail<Byte>>{rail});
      round.delay_before(kEntry);
      __syncthreads();
      if (!rail.exchange(true)) return false;
      transform(all, rail.result(), write_to(parts.on(round.args.rank)));
    } else {
      input.send<4>({0, length}, write_to(parts.on(round.args.rank)));
    }
    if (!barrier<Unicast>(round, Scope::kCrossesNetwork ? kExit : kEntry)) return false;

    // One loop over all members, so that short spans have all their loads in flight together.
    const auto load = [&](u32 n) {
      const u32 member = n / length;
      return load_vec(parts.on(member % kRanks, member / kRanks * length + n % length));
    };
    transform({0, args.domains * kRanks * length}, loaded<4>(load), [&](u32 n, const Vec& v) {
      slices.of_member<Byte>(slices.segment.output, n / length).store(n % length, v);
    });
    return true;
  });
}

}  // namespace symheap
