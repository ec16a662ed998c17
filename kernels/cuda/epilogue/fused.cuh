// The epilogue as a protocol's output, within the same launch.
//
// A round takes a batch of whole rows, and each block's span is its run of their pieces. Blocks
// that share a row meet through this rank's statistics area: each piece has a slot, written and
// read in one access with the round's token, so no fence is needed. A slot is reused two epochs
// later, by when its writer has had its readers' statistics of the epoch between.
#pragma once

#include "epilogue/two_passes.cuh"
#include "prims/call.cuh"

namespace symheap {

struct FusedArgs {
  CallArgs call;
  EpilogueArgs epilogue;
  Area statistics;
};

struct BetweenBlocks {
  const Round& round;
  const Area& area;

  SYMHEAP_DEVICE void post(Statistic which, u32 piece, float value) const {
    store_tagged(slot(which, piece), {round.token(), __float_as_uint(value)});
  }

  SYMHEAP_DEVICE bool take(Statistic which, u32 piece, float& value) const {
    return wait_until(round.args.watch, {round.index, kOwnBlocks, 0}, [&] {
      const Tagged seen = load_tagged(slot(which, piece));
      value = __uint_as_float(u32(seen.value));
      return Poll{seen.tag == round.token(), round.args.rank, round.token(), seen.tag};
    });
  }

  SYMHEAP_DEVICE Tagged* slot(Statistic which, u32 piece) const {
    return round.current(area).on<Tagged>(round.args.rank, piece * kStatistics + which);
  }
};

SYMHEAP_DEVICE Extent extent_of(const Run& run, const EpilogueArgs& args) {
  const u64 first = u64(run.first_token()) * args.row_vectors + run.vectors().begin;
  return {first * sizeof(Vec), u32(run.vectors().size() * sizeof(Vec))};
}

// A source that a span's indices address, seen by places.
template <class Source>
struct ByPlace {
  static constexpr u32 kBatch = Source::kBatch;
  const Source& source;
  u32 row_vectors, first;

  SYMHEAP_DEVICE u32 index(Place at) const { return at.row * row_vectors + at.column - first; }
  SYMHEAP_DEVICE auto fetch(Place at) const { return source.fetch(index(at)); }
  template <class Fetched>
  SYMHEAP_DEVICE Vec finish(Place at, const Fetched& fetched) const {
    return source.finish(index(at), fetched);
  }
};

// A `Form` of the epilogue takes a run's sums, and says whether its waits succeeded. This one
// serves every run.
struct InTwoPasses {
  template <class Access, class Quant, class Source>
  static SYMHEAP_DEVICE bool apply(const FusedArgs& args, const Round& round, const Run& run,
                                   const Quant& quant, const Source& sums) {
    return TwoPasses<Access, BetweenBlocks, 2>(args.epilogue, run, {round, args.statistics})
        .apply(quant, sums);
  }
};

// A destination for the whole span at once.
template <class Access, class Quant, class Form>
struct Fused {
  const FusedArgs& args;
  const Round& round;
  mutable bool ok = true;

  template <class Source>
  SYMHEAP_DEVICE void receive(Range, const Source& source) const {
    const Run run(args.epilogue, round.index, blockIdx.x);
    const ByPlace<Source> sums = {source, args.epilogue.row_vectors, run.vectors().begin};
    const Quant quant(args.epilogue);
    ok = Form::template apply<Access>(args, round, run, quant, sums);
    if (round.index == 0) quant.pad();
  }
};

// Runs `protocol(round, output)` for each batch of rows.
template <class Access, class Quant, class Form, class HeadStart, class Protocol>
SYMHEAP_DEVICE void run_fused(const FusedArgs& args, Protocol protocol) {
  const auto cut = [&](u32 index) {
    return extent_of(Run(args.epilogue, index, blockIdx.x), args.epilogue);
  };
  run_rounds<HeadStart>(args, args.call, cut, [&](const Round& round) {
    const Fused<Access, Quant, Form> output{args, round};
    return protocol(round, output) && output.ok;
  });
}

}  // namespace symheap
