// The middle step of two-shot, broadcast and reduce: a rank takes its share of the message from the
// ranks' inputs to their outputs.
//
// On the callers' own buffers, any block's entry barrier speaks for the whole message, and the
// kernel ends only after all exit barriers. So within a domain, this step need not keep to spans.
#pragma once

#include "all_reduce/operands.cuh"
#include "prims/scope.cuh"
#include "prims/tiles.cuh"

namespace symheap {

// `source_of` and `sink_of` take views of the inputs and of the outputs. A partial last vector is
// left to the caller.
template <class T, class Scope, class Operands, class SourceOf, class SinkOf>
[[nodiscard]] SYMHEAP_DEVICE bool move_shard(const Round& round, const Operands& operands,
                                             SourceOf source_of, SinkOf sink_of) {
  const CallArgs& args = round.args;
  if (Operands::kStagesSums || Scope::kCrossesNetwork || !may_draw_tiles(args)) {
    const Range shard = operands.whole(round.shard(args.rank));
    const auto source = from(source_of(operands.inputs()));
    return Scope::template sum<T>(round, shard, into(sink_of(operands.outputs())), source);
  }
  if (round.index == 0) {
    transform_tiles(
        args, args.bytes / sizeof(Vec),
        [&](u64 first) { return source_of(View{operands.inputs().window}.skip(first)); },
        [&](u64 first) { return sink_of(View{operands.outputs().window}.skip(first)); });
  }
  return true;
}

}  // namespace symheap
