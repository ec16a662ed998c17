// Moves and sums data across domains. A rail is the ranks with one place in their domains.
//
// The host supplies the schedule, and runtime/src/plan/rail tests it. A schedule has stages, and in
// each a rank puts some parts, awaits its peers' puts, and adds. The grid sends as one: the last
// block to reach a stage issues its puts, a thread for each. A put either has a signal, whose flag
// is its own, or is one of prims/rail_chunk.cuh's packets.
//
// The data goes through in chunks, as a pipeline. In tick t a block produces chunk t, and moves
// each earlier chunk on by one stage, so the network always has puts to work on.
//
// Chunks take turns in a ring of slots, and the data is its own credit. With S stages, a rank that
// starts chunk c has finished chunk c - S - 1. So all blocks of the rail have started that, and
// have finished chunk c - 2 S - 2, whose slot is therefore free everywhere. prims/call.cuh argues
// the same for the two copies that rounds alternate between. So no quiet is needed.
#pragma once

#include "prims/barrier.cuh"
#include "prims/rail_sum.cuh"
#include "prims/transport.cuh"

namespace symheap {

// A rail's flags begin with this many counters of blocks. Mirrored by kernels/src/abi.rs.
constexpr u32 kRailCounters = 2048;

// For a rail whose results can only be delivered a chunk at a time.
struct NoSink {};

template <class Sink>
constexpr bool kIsSink = true;
template <>
constexpr bool kIsSink<NoSink> = false;

template <class T>
class Rail {
 public:
  using Chunk = RailChunk<T>;

  // All blocks of the rail's ranks must give the same `chunks` and `longest`.
  // A planted fault drops the call's first signal, which a barrier may have sent.
  SYMHEAP_DEVICE Rail(const Round& round, u32 chunks, u32 longest, bool sends_first = kRanks == 1)
      : round_(round), chunks_(chunks), longest_(longest), sends_first_(sends_first) {}

  // `cut(number)` gives this block's `RailCut` of a chunk. `produce(chunk)` fills it, and
  // `deliver(chunk)` takes its result. Both say whether their waits succeeded, the second in all
  // threads alike. Where the last stage makes the whole result, a `sink` takes that instead, which
  // saves writing it and reading it back.
  template <class Cut, class Produce, class Deliver, class Sink = NoSink>
  [[nodiscard]] SYMHEAP_DEVICE bool run(Cut cut, Produce produce, Deliver deliver,
                                        const Sink& sink = {}) const {
    const u32 stages = round_.args.flow.stages;
#pragma unroll 1
    for (u32 tick = 0; tick < chunks_ + stages; ++tick) {
#pragma unroll 1
      for (u32 stage = tick - least(tick, chunks_ - 1); stage <= least(tick, stages); ++stage) {
        const Chunk chunk(round_, tick - stage, cut(tick - stage), longest_);
        if (stage == 0) chunk.add_stamps();
        const bool sinks = kIsSink<Sink> && stage == stages && ends_in_whole_sum();
        const auto intercept = [&](u32 i, const Vec& sum) {
          if constexpr (kIsSink<Sink>) {
            if (sinks && i < chunk.range.size())
              sink(chunk.range.begin + i, OnRail<T>::leaving(sum));
          }
          return sinks;
        };
        if (!__syncthreads_and(stage == 0 ? produce(chunk)
                                          : take(chunk, stage - 1, tick, intercept)))
          return false;
        if (stage < stages) {
          send(chunk, stage);
        } else if (!sinks && !deliver(chunk)) {
          return false;
        }
      }
    }
    return true;
  }

  // The block must have met since it wrote the parts.
  SYMHEAP_DEVICE void send(const Chunk& chunk, u32 stage) const {
    if (gridDim.x > 1) {
      u32* const counter = reinterpret_cast<u32*>(flag(chunk, 0, stage));
      if (!__syncthreads_and(threadIdx.x != 0 || is_last_block_at(counter))) return;
    }
    const bool drops_put =
        sends_first_ && round_.args.drops_signal && round_.index == 0 && chunk.number == 0;
    put_each(round_.args.rail.step_count, [&](u32 n) {
      const RailStep step = step_of(stage, n);
      return Put{step.action == RailStep::kPut && !(drops_put && n == 0),
                 chunk.landing(step.to),
                 chunk.own(step.from),
                 step.parts * chunk.pitch(),
                 chunk.is_packets() ? nullptr : flag(chunk, kRailCounters, step.flag),
                 signal_value(chunk),
                 step.pe};
    });
  }

 private:
  SYMHEAP_DEVICE bool ends_in_whole_sum() const {
    const RailFlow& flow = round_.args.flow;
    return round_.args.rail.parts == 1 && flow.sums[flow.stages - 1].parts > 0;
  }

  // The second half of a stage. False in the threads whose wait has expired.
  template <class Intercept>
  SYMHEAP_DEVICE bool take(const Chunk& chunk, u32 stage, u32 tick, Intercept intercept) const {
    const Site site = round_.site(kNetwork, tick);
    const RailSum sum = round_.args.flow.sums[stage];
    bool arrived = true;
#pragma unroll 1
    for (u32 n = threadIdx.x; n < round_.args.rail.step_count && arrived; n += blockDim.x) {
      const RailStep step = step_of(stage, n);
      if (step.action == RailStep::kWait) arrived = wait(chunk, step, site);
    }
    if (!chunk.is_packets()) {
      if (!__syncthreads_and(arrived)) return false;
      arrived = threadIdx.x != 0 || wait_for_transport(round_, Errand::kShowArrivals);
    }
    if constexpr (kHasData<T>) {
      if (sum.parts > 0)
        return __syncthreads_and(arrived) && add(chunk, stage, sum, site, intercept);
    }
    return arrived;
  }

  template <class Intercept>
  SYMHEAP_DEVICE bool add(const Chunk& chunk, u32 stage, const RailSum& sum, Site site,
                          Intercept intercept) const {
    const auto sender = [&](u32 place) { return sender_of(stage, place); };
    if constexpr (kIsSummable<T>) {
      if (sum.landed_parts > sum.parts)
        return StageSum<T, kLoadsInFlight>(chunk, sum).run(site, sender, intercept);
    }
    return StageSum<T, 2>(chunk, sum).run(site, sender, intercept);
  }

  // For a put's signal, or for this block's last stamp in a packet. So only one thread polls while
  // the data is on its way.
  SYMHEAP_DEVICE bool wait(const Chunk& chunk, const RailStep& step, Site site) const {
    Vec* const stamp = chunk.landing(step.to + step.parts - 1) + chunk.share() + chunk.stride - 1;
    u64* const word =
        chunk.is_packets() ? reinterpret_cast<u64*>(stamp) : flag(chunk, kRailCounters, step.flag);
    const u64 expected = chunk.is_packets() ? chunk.stamp() : signal_value(chunk);
    return wait_until(round_.args.watch, site, [&] {
      let_land(word, expected, step.pe);
      const u64 seen = load_flag<Order::kAcquire>(word);
      return Poll{seen == expected, kRanks + step.domain, expected, seen};
    });
  }

  SYMHEAP_DEVICE u32 sender_of(u32 stage, u32 place) const {
    u32 domain = 0;
#pragma unroll 1
    for (u32 n = 0; n < round_.args.rail.step_count; ++n) {
      const RailStep step = step_of(stage, n);
      if (step.action == RailStep::kWait && place - step.to < step.parts) domain = step.domain;
    }
    return kRanks + domain;
  }

  SYMHEAP_DEVICE RailStep step_of(u32 stage, u32 n) const {
    return round_.args.rail.steps[stage * round_.args.rail.step_count + n];
  }

  // Each slot has its own, from word `first` on.
  SYMHEAP_DEVICE u64* flag(const Chunk& chunk, u32 first, u32 number) const {
    return round_.current(round_.args.rail.flags)
        .template on<u64>(round_.args.rank, first + number * round_.args.flow.slots + chunk.slot);
  }

  // It tells the laps of the ring apart.
  SYMHEAP_DEVICE u64 signal_value(const Chunk& chunk) const {
    return token_at(round_, chunk.number / round_.args.flow.slots);
  }

  const Round& round_;
  const u32 chunks_, longest_;
  const bool sends_first_;
};

}  // namespace symheap
