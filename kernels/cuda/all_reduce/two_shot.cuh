// Two-shot: each rank reduces its own shard and writes it to every rank. The least traffic.
//
//   1. Publish the input and pass the entry barrier. It also says that outputs may be overwritten.
//   2. Sum the own shard over all ranks, and store it to all ranks' outputs. One thread reads and
//      then writes each vector, and no other rank touches it, so this is safe in place.
//   3. Pass the exit barrier. Its release covers step 2, so the output is whole and the input free.
//   4. If staged, copy the result out. The copy is reused two epochs later.
//
// Those are the steps for the callers' own buffers, and before an epilogue. Other calls overlap
// them: all_reduce/staging_ring.cuh.
//
// Where peers cannot write the output and no switch spreads the sums, they stay with their owner
// in step 2, and step 4 reads them from there. That saves writing the whole message once.
//
// A rank that is alone in its domain has only its rail, which takes any operands as they lie.
#pragma once

#include "all_reduce/shard.cuh"
#include "all_reduce/staging_ring.cuh"
#include "prims/barrier.cuh"
#include "prims/multicast.cuh"

namespace symheap {

template <class T, class Fabric, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool spread_sums(const Round& round, const Operands& operands,
                                const Output& output) {
  const Range shard = round.shard(round.args.rank);
  const auto sums = [](View inputs) { return Fabric::template load_reduce<T>(inputs); };
  const auto to_all = [](View outputs) { return Fabric::store(outputs); };
  if (!move_shard<T, Scope>(round, operands, sums, to_all)) return false;
  operands.reduce_tail(shard, [&](u32 i, const Vec& sum) { operands.store_tail(i, sum); });

  if (!barrier<Fabric>(round, kExit)) return false;
  operands.collect(output);
  return true;
}

// Lines are dealt to the ranks in turn, so that step 4 uses all links at once.
template <class T, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool collect_sums(const Round& round, const Operands& operands,
                                 const Output& output) {
  const u32 rank = round.args.rank;
  const Range own = dealt_range(rank, round.span().end);
  const View inputs = operands.inputs(), sums = operands.outputs();
  const auto terms = own_lines(Unicast::load_reduce<T>(inputs), rank);
  const auto keep = [=](u32 i, const Vec& sum) {
    store_vec(sums.on(rank, dealt_index(rank, i)), sum);
  };
  if (!Scope::template sum<T>(round, own, into(keep), from(terms))) return false;

  if (!barrier<Unicast>(round, kExit)) return false;
  const auto load = [=](u32 i) { return load_vec(sums.on(dealt_to(i), i)); };
  output.receive(round.span(), loaded<Operands::kLoads>(load));
  return true;
}

template <class T, class Scope, class Destination>
SYMHEAP_DEVICE bool sum_inputs(const Round& round, const Destination& output) {
  round.delay_before(kEntry);
  round.delay_before(kExit);
  return Scope::template sum<T>(round, round.span(), output, [&](Range chunk, const auto& to) {
    round.input<T>().template send<4>(chunk, [&](u32 i, const Vec& v) { to.store(i, v); });
    return true;
  });
}

template <class T, class Scope, class Operands>
SYMHEAP_DEVICE bool sum_alone(const Round& round, const Operands&, const Tensor<T>& output) {
  return sum_inputs<T, Scope>(round, output);
}

// An epilogue takes the whole span at once, so the chunks gather in the staging area.
template <class T, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool sum_alone(const Round& round, const Operands& operands, const Output& output) {
  if (!sum_inputs<T, Scope>(round, into(write_to(operands.outputs().on(0))))) return false;
  __syncthreads();
  operands.collect(output);
  return true;
}

template <class Output>
constexpr bool kIsTensor = false;
template <class T>
constexpr bool kIsTensor<Tensor<T>> = true;

template <class T, class Fabric, class Scope, class Operands, class Output>
SYMHEAP_DEVICE bool two_shot(const Round& round, const Output& output) {
  const Operands operands{round};
  if constexpr (kRanks == 1 && Scope::kCrossesNetwork) {
    return sum_alone<T, Scope>(round, operands, output);
  } else if constexpr (Operands::kStaged && kIsTensor<Output>) {
    return StagingRing<T, Fabric, Scope>(round).run(output);
  } else if (!operands.template enter<Fabric>()) {
    return false;
  } else if constexpr (Operands::kStagesSums && !Fabric::kIsMulticast) {
    return collect_sums<T, Scope>(round, operands, output);
  } else {
    return spread_sums<T, Fabric, Scope>(round, operands, output);
  }
}

}  // namespace symheap
