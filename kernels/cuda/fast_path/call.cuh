// The fast path of the flag-in-data protocols: the usual small call, as straight code.
//
// A small call keeps few warps busy, and a lone warp issues an instruction only every few cycles,
// so its time is mostly the length of its path. The fast path takes one round of whole, aligned
// vectors, in one domain or in several that are one step apart. It keeps all data in registers, and
// up to eight ranks a domain, it has no loops over data but the polls.
//
// Its messages are those of the general path, so each block of each rank chooses on its own.
//
// `ThreadSlots` say which vectors of the span, their `extent`, a thread takes: `index(k)` for each
// k < `kVectors` that it `has(k)`. An `Output` takes their sums. Its `load_ahead()` starts what
// need not wait for them, and the whole block then calls `take(sums)`. It uses the first
// `kSharedBytes` of shared memory. `Half` is the same output with half as many slots.
#pragma once

#include "prims/fingerprint.cuh"

namespace symheap {

// A protocol's first hop and the fingerprint are prims/call.cuh's head start.
template <class Protocol, class ThreadSlots>
struct FastPathStart {
  const CallArgs& args;
  const ThreadSlots& slots;

  SYMHEAP_DEVICE auto load() const {
    const auto* input = reinterpret_cast<const Vec*>(args.input + slots.extent.first_byte);
    return Protocol::load(input, args.rank, slots);
  }

  template <class Own>
  SYMHEAP_DEVICE void send(const CallArgs&, u64 epoch, const Own& own) const {
    const Round round(args, epoch, 0, slots.extent);
    Protocol::send(round, slots, own);
    typename Protocol::Fingerprints(round).send();
  }
};

// False, having done nothing, if this block needs the general path. `all` is the kernel's whole
// argument, which holds `args`.
template <class Protocol, class Output, class Args>
SYMHEAP_DEVICE bool try_with_slots(const Args& all, const CallArgs& args) {
  using ThreadSlots = typename Output::ThreadSlots;
  const ThreadSlots slots(all);
  const bool is_tampered_with = args.delay_us != 0 || args.drops_signal;
  // Ahead of the test below: as a part of it, it costs fused kernels up to eight registers.
  const bool is_aligned = is_vector_aligned(args.input);
  if (args.rounds != 1 || is_tampered_with || !is_aligned || !slots.fit(all)) return false;
  if (!Protocol::fits(args)) return false;
  const FastPathStart<Protocol, ThreadSlots> head_start = {args, slots};
  run_call(all, args, head_start, [&](u64 epoch, const auto& own) {
    const Round round(args, epoch, 0, slots.extent);
    typename Protocol::Fingerprints fingerprints(round);
    Output output{all, round, slots};
    Vec sums[ThreadSlots::kVectors] = {};
    const bool has_sums = Protocol::sum(round, slots, own, fingerprints, output, sums);
    const bool is_taken = output.take(sums);
    // Across domains they have been awaited, before the sums left.
    return (Protocol::kCrossesNetwork || fingerprints.wait()) && has_sums && is_taken;
  });
  return true;
}

// The same, by the fewest slots that will do. Each power of two has a path of its own, since code
// that is skipped still costs.
template <class Protocol, class Output, class Args>
SYMHEAP_DEVICE bool try_fast_path(const Args& all, const CallArgs& args) {
  if constexpr (Output::ThreadSlots::kVectors > 1) {
    if (try_fast_path<Protocol, typename Output::Half>(all, args)) return true;
  }
  return try_with_slots<Protocol, Output>(all, args);
}

}  // namespace symheap
