// How far a sum reaches. Each protocol runs inside its domain, and hands its sums over here.
//
// A destination takes vectors by `receive(range, source)` or `store(i, vector)`. `produce(to)`
// gives the domain's sums of `range` to one, and says whether its waits succeeded. The last
// destination is the protocol's `output`: the caller's tensor, or an epilogue.
#pragma once

#include "prims/rail.cuh"

namespace symheap {

struct OneDomain {
  static constexpr bool kCrossesNetwork = false;

  template <class T, class Destination, class Produce>
  static SYMHEAP_DEVICE bool sum(const Round&, Range, const Destination& to, Produce produce) {
    return produce(to);
  }
};

// Blocks and rounds are independent, so while some wait for the network, others use NVLink.
struct AcrossDomains {
  static constexpr bool kCrossesNetwork = true;

  template <class T, class Destination, class Produce>
  static SYMHEAP_DEVICE bool sum(const Round& round, Range range, const Destination& to,
                                 Produce produce) {
    const Rail<T> rail(round, range);
    if (!__syncthreads_and(produce(rail)) || !rail.exchange()) return false;
    to.receive(range, rail.result());
    return true;
  }
};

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

// The `produce` for sums that are a source.
template <class Source>
SYMHEAP_DEVICE auto from(Range range, Source source) {
  return [=](const auto& to) {
    to.receive(range, source);
    return true;
  };
}

}  // namespace symheap
