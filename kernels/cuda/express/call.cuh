// The express form of the flag-in-data protocols: the usual small call, as straight code.
//
// A small call keeps few warps busy, and a lone warp issues an instruction only every few cycles,
// so its time is mostly the length of its path. This form takes one round of whole, aligned
// vectors, within a domain of at most eight ranks. It has no loops but the polls, and keeps all
// data in registers.
//
// Its messages are those of the general form, so each block of each rank chooses on its own.
//
// `Seats` say which vectors of the span, their `extent`, a thread takes: `index(k)` for each
// k < `kVectors` that it `has(k)`. An `Output` takes their sums. Its `load_ahead()` starts what
// need not wait for them, and the whole block then calls `take(sums)`. It uses the first
// `kSharedBytes` of shared memory. `Half` is the same output with half as many seats.
#pragma once

#include "express/greeting.cuh"

namespace symheap {

// A protocol's first hop and the greeting are prims/call.cuh's head start.
template <class Protocol, class Seats>
struct ExpressStart {
  const CallArgs& args;
  const Seats& seats;

  SYMHEAP_DEVICE auto load() const {
    const auto* input = reinterpret_cast<const Vec*>(args.input + seats.extent.first_byte);
    return Protocol::load(input, args.rank, seats);
  }

  template <class Own>
  SYMHEAP_DEVICE void send(const CallArgs&, u64 epoch, const Own& own) const {
    const Round round(args, epoch, 0, seats.extent);
    Protocol::send(round, seats, own);
    Greeting(round).send();
  }
};

// False, having done nothing, if this block needs the general form. `all` is the kernel's whole
// argument, which holds `args`.
template <class Protocol, class Output, class Args>
SYMHEAP_DEVICE bool run_express(const Args& all, const CallArgs& args) {
  using Seats = typename Output::Seats;
  const Seats seats(all);
  const bool is_tampered_with = args.delay_us != 0 || args.drops_signal;
  const bool is_aligned = reinterpret_cast<u64>(args.input) % sizeof(Vec) == 0;
  if (args.rounds != 1 || is_tampered_with || !is_aligned || !seats.fit(all)) return false;
  run_call(all, args, ExpressStart<Protocol, Seats>{args, seats}, [&](u64 epoch, const auto& own) {
    const Round round(args, epoch, 0, seats.extent);
    Greeting greeting(round);
    Output output{all, round, seats};
    Vec sums[Seats::kVectors] = {};
    const bool has_sums = Protocol::sum(round, seats, own, greeting, output, sums);
    const bool is_taken = output.take(sums);
    return greeting.hear() && has_sums && is_taken;
  });
  return true;
}

// The same, by the fewest seats that will do. Each power of two has a path of its own, since code
// that is skipped still costs.
template <class Protocol, class Output, class Args>
SYMHEAP_DEVICE bool run_shortest_express(const Args& all, const CallArgs& args) {
  if constexpr (Output::Seats::kVectors > 1) {
    if (run_shortest_express<Protocol, typename Output::Half>(all, args)) return true;
  }
  return run_express<Protocol, Output>(all, args);
}

}  // namespace symheap
