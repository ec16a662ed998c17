// One collective call: its arguments, its counters, and how its data is cut up.
//
// A call runs in rounds. In each, block b takes one span of the message. Within a domain it deals
// only with block b of the other ranks, and no grid-wide barrier exists.
//
// The epoch counts rounds over a communicator's life. It lives in device memory, so a replayed
// graph moves it on. Flags and scratch space come in two copies, chosen by the epoch's parity. Two
// suffice because every round hears from every rank: whoever starts epoch e + 2 knows that all
// ranks have left epoch e. The epoch is 64 bits wide and only compared for equality; wrapping keeps
// its parity alternating.
#pragma once

#include "prims/tensor.cuh"
#include "prims/wait.cuh"
#include "prims/window.cuh"

namespace symheap {

// Each block has its own copy, so that reading and advancing them needs no atomics.
struct alignas(16) Counters {
  u64 call;
  u64 epoch;
};

// Part of the workspace: two copies, `stride` bytes apart.
struct Area {
  u64 offset, stride;

  SYMHEAP_DEVICE u64 start(u64 epoch) const { return offset + (epoch & 1) * stride; }
};

// A put or a wait of prims/rail.cuh's schedule. The structs from here to `CallArgs` are mirrored by
// kernels/src/abi.rs. Places and lengths count the parts of a slot.
struct RailStep {
  enum Action : u32 { kPut, kWait } action;  // any other value only pads a stage
  u32 domain, pe;                            // the other side
  u32 flag;
  u32 from, to, parts;
};

// What a stage adds: the landed parts, in runs of `parts`, and this rank's own among them.
struct RailSum {
  u32 own, own_turn;  // past all terms, for a copy of what has landed
  u32 landed, landed_parts;
  u32 to, parts;  // no parts, if the stage has no sum
};

struct RailArgs {
  const RailStep* steps;
  u32 step_count;  // of each stage
  u32 parts;       // into which a chunk is cut
  u32 rotation;    // the part that lies first
  u32 result;      // where the sums end up
  u64 scratch;     // a block's vectors of data in a part, at most
  Area flags, buffers;
};

struct RailFlow {
  const RailSum* sums;  // one for each stage
  u32 stages, chunks, slots;
  u32 is_packets;
  u32 places, landings;  // the parts of a slot in `buffers`, and in `inbox`
  Area inbox;            // where puts land: with signals, `buffers` again
};

struct CallArgs {
  Watch watch;
  Counters* counters;
  u64 fingerprint;  // a hash of the arguments on which all ranks must agree
  u64 label;        // the plan, for the flight recorder
  char* input;
  char* output;
  u64 bytes;
  u32 rank;     // in the domain
  u32 rounds;   // 0 only uses up the call's number: a planted fault
  u32 span;     // vectors that a block takes in a round
  u32 shard;    // vectors of a span that one rank reduces
  u64 scratch;  // vectors of `staging` or `inbox` that a block has
  u32 delay_phase;
  u32 delay_us;
  u32 drops_signal;    // a planted fault: the last block omits its first signal to one peer
  u32 completes_late;  // a dependent launch starts only when this one ends
  u64 is_registered;   // peers reach an operand through CUDA IPC
  Area flags, staging, inbox;
  // In one domain, all_reduce/staging_ring.cuh has `rail.scratch` and `flow.chunks`, and the rest
  // of these two is not set.
  RailArgs rail;
  RailFlow flow;
  Window workspace;
  Window inputs, outputs;  // set only where the kernel works on the caller's buffers directly
};

// In the order in which a round passes them. Mirrored by `Phase` in kernels/src/abi.rs.
enum Phase : u32 {
  kEntry,      // inputs are ready
  kReduce,     // terms arrive
  kNetwork,    // another domain's data arrives
  kBroadcast,  // sums arrive
  kExit,       // peers are done with this rank's memory
  kPhases,
};

// Where a block's span lies in the message. Past the end it is empty.
struct Extent {
  u64 first_byte;
  u32 bytes;
};

// Cuts the message into spans of one length.
SYMHEAP_DEVICE Extent even_span(const CallArgs& args, u32 round) {
  const u64 first = (u64(round) * gridDim.x + blockIdx.x) * args.span * sizeof(Vec);
  return {first, u32(least<u64>(args.bytes - least(first, args.bytes), args.span * sizeof(Vec)))};
}

class Round {
 public:
  SYMHEAP_DEVICE Round(const CallArgs& args, u64 first_epoch, u32 index, Extent extent)
      : args(args), epoch(first_epoch + index), index(index), extent(extent) {}

  const CallArgs& args;
  const u64 epoch;
  const u32 index;
  const Extent extent;

  SYMHEAP_DEVICE u64 first_byte() const { return extent.first_byte; }
  SYMHEAP_DEVICE u32 bytes() const { return extent.bytes; }
  SYMHEAP_DEVICE Range span() const { return {0, u32((bytes() + sizeof(Vec) - 1) / sizeof(Vec))}; }
  SYMHEAP_DEVICE Range shard(u32 rank) const { return span().part(rank, args.shard); }

  template <class T>
  SYMHEAP_DEVICE Tensor<T> input() const {
    return {args.input + first_byte(), bytes()};
  }
  template <class T>
  SYMHEAP_DEVICE Tensor<T> output() const {
    return {args.output + first_byte(), bytes()};
  }

  // This epoch's copy of `area`.
  SYMHEAP_DEVICE View current(const Area& area) const {
    return {args.workspace, area.start(epoch)};
  }

  // This block's part of it.
  SYMHEAP_DEVICE View scratch(const Area& area) const {
    return {args.workspace, pinned(current(area).skip(blockIdx.x * args.scratch).offset)};
  }

  // The value of this round's flags. Ranks that disagree about a call never see each other's.
  SYMHEAP_DEVICE u64 token() const { return args.fingerprint + epoch; }

  SYMHEAP_DEVICE Site site(Phase phase, u32 tick = 0) const { return {index, phase, tick}; }

  SYMHEAP_DEVICE bool drops_signal() const {
    return args.drops_signal && index == 0 && blockIdx.x + 1 == gridDim.x;
  }

  // Makes this rank a straggler, if the caller asked for that before `phase`.
  SYMHEAP_DEVICE void delay_before(Phase phase) const {
    if (args.delay_us == 0 || args.delay_phase != phase || index != 0) return;
    const auto is_aborted = [&] {
      return load_flag<Order::kRelaxed>(&args.watch.status->abort) != 0;
    };
    if (threadIdx.x == 0) idle_for(args.delay_us * u64(1000), is_aborted);
    __syncthreads();
  }
};

// Writes the call to the flight recorder: nothing waits for these stores. Each word
// ends in the same byte of the call's number, so that the host can tell an entry that is half
// written.
SYMHEAP_DEVICE void record_start(const CallArgs& args, u64 call) {
  if (blockIdx.x + 1 != gridDim.x || threadIdx.x != blockDim.x - 1) return;
  const u64 words[] = {call + 1, args.label, args.bytes, args.fingerprint};
  DeviceState& state = args.watch.state();
#pragma unroll
  for (u32 w = 0; w < 4; ++w) {
    state.calls[call % kRecordedCalls][w] = words[w] << 8 | u8(call / kRecordedCalls + 1);
  }
  state.started = call + 1;
  // So the call's first slow wait mirrors this entry, and is not taken for one of the last call's.
  state.accounted = 0;
}

// A protocol's first sends, ahead of the call's bookkeeping. It is made while the previous kernel
// still runs; `load()` goes out together with the loads of the counters, and `send(args, epoch,
// loaded)` follows them at once.
struct NoHeadStart {
  SYMHEAP_DEVICE NoHeadStart(const CallArgs&, Extent) {}
  SYMHEAP_DEVICE Vec load() const { return {}; }
  SYMHEAP_DEVICE void send(const CallArgs&, u64, const Vec&) const {}
};

// Waits for the previous kernel, does the call's bookkeeping, and runs `body(first_epoch, loaded)`,
// which says whether its waits succeeded. `all` is the kernel's whole argument, which holds `args`.
template <class Args, class HeadStart, class Body>
SYMHEAP_DEVICE void run_call(const Args& all, const CallArgs& args, const HeadStart& head_start,
                             Body body) {
  preload_arguments(all);
  wait_for_previous_kernel();
  // Releasing it later, or working out addresses before the wait, gains little or loses elsewhere.
  if (!args.completes_late) release_next_kernel();
  const auto loaded = head_start.load();
  const Counters counters = args.counters[blockIdx.x];
  const u64 poison = kWatched ? load_flag<Order::kRelaxed>(&args.watch.state().poison) : 0;
  if (poison == 0) head_start.send(args, counters.epoch, loaded);
  // A vote, because the poison could reach only some threads. After it, all have read the counters.
  if (!__syncthreads_and(poison == 0)) return;
  if constexpr (kWatched) record_start(args, counters.call);
  // A skipped call hears from nobody, so it must leave the parity as it is.
  const u32 epochs = args.rounds > 0 ? args.rounds : 2;
  // Blocks that this launch lacks must find their counters in step when a larger one comes.
  for (u32 b = blockIdx.x + threadIdx.x * gridDim.x; b < kMaxBlocks; b += blockDim.x * gridDim.x) {
    args.counters[b] = {counters.call + 1, counters.epoch + epochs};
  }
  if (body(counters.epoch, loaded) && kWatched && threadIdx.x == 0)
    args.watch.state().finished[blockIdx.x] = u32(counters.call + 1);
}

// Runs `body(round)` for each round, until one returns false in all threads of the block.
// `cut(index)` gives the block's span.
template <class HeadStart = NoHeadStart, class Args, class Cut, class Body>
SYMHEAP_DEVICE void run_rounds(const Args& all, const CallArgs& args, Cut cut, Body body) {
  run_call(all, args, HeadStart(args, cut(0)), [&](u64 first_epoch, const auto&) {
#pragma unroll 1
    for (u32 index = 0; index < args.rounds; ++index) {
      if (!body(Round(args, first_epoch, index, cut(index)))) return false;
    }
    return true;
  });
}

template <class HeadStart = NoHeadStart, class Body>
SYMHEAP_DEVICE void run_rounds(const CallArgs& args, Body body) {
  run_rounds<HeadStart>(args, args, [&](u32 index) { return even_span(args, index); }, body);
}

}  // namespace symheap
