// Sums across domains. A rail is the ranks with one place in their domains; they hold the same
// range.
//
// The host supplies the schedule as a list of steps over equal parts of the range, and
// runtime/src/plan/rail.rs tests it. Each put has a flag of its own, which one sender sets to the
// round's token. Sources are in the heap. None is overwritten until its receiver has answered:
// within a round by the schedule's design, and two epochs later because a sum has heard from the
// whole rail. So no quiet is needed.
#pragma once

#include "prims/call.cuh"
#include "prims/sum.cuh"
#include "prims/transport.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
constexpr u32 kRailFlags = 32;

template <class T>
class Rail {
 public:
  SYMHEAP_DEVICE Rail(const Round& round, Range range)
      : round_(round),
        origin_(range.begin),
        part_((range.size() + round.args.rail.parts - 1) / round.args.rail.parts) {}

  // These two take the domain's own sums.
  SYMHEAP_DEVICE void store(u32 i, const Vec& v) const { store_vec(at(0) + place(i), v); }

  template <class Source>
  SYMHEAP_DEVICE void receive(Range range, const Source& source) const {
    transform(range, source, [&](u32 i, const Vec& v) { store(i, v); });
  }

  // Runs the schedule. The block must have met since it stored its sums.
  // A planted fault drops the call's first signal, which a barrier may have sent.
  [[nodiscard]] SYMHEAP_DEVICE bool exchange(bool sends_first = kRanks == 1) const {
    const RailArgs& rail = round_.args.rail;
    bool drops_put = sends_first && round_.drops_signal();
#pragma unroll 1
    for (u32 n = 0; n < rail.step_count; ++n) {
      const RailStep step = rail.steps[n];
      if (step.action == RailStep::kPut && drops_put) {
        drops_put = false;
      } else if (step.action == RailStep::kPut) {
        put_signal(at(step.to), at(step.from), step.parts * part_, flag(step), round_.token(),
                   step.pe);
      } else if (step.action == RailStep::kAdd) {
        add(T{}, step);
      } else if (!__syncthreads_and(threadIdx.x != 0 || wait(step, n))) {
        return false;
      }
    }
    return true;
  }

  // A source: the sums over all domains.
  SYMHEAP_DEVICE auto result() const {
    const Vec* sums = at(round_.args.rail.result);
    return loaded<kLoadsInFlight / 2>([*this, sums](u32 i) { return load_vec(sums + place(i)); });
  }

 private:
  template <class Summable>
  SYMHEAP_DEVICE void add(Summable, const RailStep& step) const {
    Vec *const to = at(step.to), *const from = at(step.from);
    const auto sums =
        summed<T, 2>([=](u32 k, u32 i) { return load_vec((k == 0 ? to : from) + i); });
    transform({0, step.parts * part_}, sums, write_to(to));
    __syncthreads();
  }

  // Schedules that move bytes have no additions.
  SYMHEAP_DEVICE void add(Byte, const RailStep&) const {}

  SYMHEAP_DEVICE Vec* at(u32 part) const {
    const RailArgs& rail = round_.args.rail;
    return round_.current(rail.buffers)
        .skip(blockIdx.x * rail.scratch)
        .on(round_.args.rank, part * part_);
  }

  // A schedule may keep its parts rotated, so that what it sends is contiguous.
  SYMHEAP_DEVICE u32 place(u32 i) const {
    const u32 shift = round_.args.rail.rotation * part_, index = i - origin_;
    return index >= shift ? index - shift : index + round_.args.rail.parts * part_ - shift;
  }

  SYMHEAP_DEVICE u64* flag(const RailStep& step) const {
    return round_.current(round_.args.rail.flags)
        .template on<u64>(round_.args.rank, blockIdx.x * kRailFlags + step.flag);
  }

  SYMHEAP_DEVICE bool wait(const RailStep& step, u32 n) const {
    const bool is_signalled = wait_until(round_.args.watch, round_.site(kNetwork, n), [&] {
      const bool arrived = test_signal(flag(step), round_.token(), step.pe);
      return Poll{arrived, kRanks + step.domain, round_.token(),
                  load_flag<Order::kAcquire>(flag(step))};
    });
    return is_signalled && wait_for_transport(round_, Errand::kShowArrivals);
  }

  const Round& round_;
  const u32 origin_, part_;
};

}  // namespace symheap
