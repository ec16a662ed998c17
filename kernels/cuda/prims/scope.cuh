// How far a sum reaches. Each protocol runs inside its domain, and hands its sums over here.
//
// A destination takes vectors by `receive(range, source)` or `store(i, vector)`. `produce(chunk,
// to)` gives one the domain's sums of a chunk of `range`, and says whether its waits succeeded. The
// last destination is the protocol's `output`: the caller's tensor, or an epilogue. Where either
// needs all of `range` at once, the plan makes that one chunk.
#pragma once

#include "prims/rail.cuh"

namespace symheap {

// Makes a sink a destination.
template <class Sink>
struct Into {
  Sink sink;

  template <class Source>
  SYMHEAP_DEVICE void receive(Range range, const Source& source) const {
    transform(range, source, sink);
  }
};

template <class Sink>
SYMHEAP_DEVICE Into<Sink> into(Sink sink) {
  return {sink};
}

// And a destination a sink.
template <class Destination>
struct StoreTo {
  const Destination& to;
  SYMHEAP_DEVICE void operator()(u32 i, const Vec& v) const { to.store(i, v); }
};

// A destination as a sink, if it takes single vectors.
template <class Destination>
SYMHEAP_DEVICE NoSink sink_of(const Destination&) {
  return {};
}

template <class Sink>
SYMHEAP_DEVICE const Sink& sink_of(const Into<Sink>& to) {
  return to.sink;
}

template <class T>
SYMHEAP_DEVICE StoreTo<Tensor<T>> sink_of(const Tensor<T>& to) {
  return {to};
}

struct OneDomain {
  static constexpr bool kCrossesNetwork = false;

  template <class T, class Destination, class Produce>
  static SYMHEAP_DEVICE bool sum(const Round&, Range range, const Destination& to,
                                 Produce produce) {
    return produce(range, to);
  }
};

struct AcrossDomains {
  static constexpr bool kCrossesNetwork = true;

  template <class T, class Destination, class Produce>
  static SYMHEAP_DEVICE bool sum(const Round& round, Range range, const Destination& to,
                                 Produce produce) {
    const u32 part = u32(round.args.rail.scratch);
    return Rail<T>(round, round.args.flow.chunks, part)
        .run([&](u32 n) { return RailCut{range.part(n, round.args.rail.parts * part), part}; },
             [&](const RailChunk<T>& chunk) { return produce(chunk.range, chunk); },
             [&](const RailChunk<T>& chunk) {
               to.receive(chunk.range, chunk.result());
               return true;
             },
             sink_of(to));
  }
};

// The `produce` for sums that are a source.
template <class Source>
SYMHEAP_DEVICE auto from(Source source) {
  return [=](Range chunk, const auto& to) {
    to.receive(chunk, source);
    return true;
  };
}

}  // namespace symheap
