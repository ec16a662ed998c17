// Where one chunk of a rail's data lies, and how a block writes and reads its share of it.
//
// A slot holds a chunk as a row of equal parts. Within a part the blocks' shares lie side by side,
// so one put carries a part of the whole grid.
//
// A packet is a put without a signal. It lands in the inbox, and shows its own arrival as
// prims/sentinel.cuh says. Each block's share of it ends in a stamp, which holds the round's token:
// so ranks that disagree take nothing from each other, and an empty call still hears from all.
// Bytes have no value to spare for a sentinel, so each word of their packets carries 16 bits.
// Other types without one travel only with signals.
#pragma once

#include "prims/call.cuh"
#include "prims/sentinel.cuh"

namespace symheap {

// The element type of a barrier.
struct NoData {};

template <class T>
constexpr bool kHasData = true;
template <>
constexpr bool kHasData<NoData> = false;

template <class T>
constexpr bool kIsSummable = kHasData<T>;
template <>
constexpr bool kIsSummable<Byte> = false;

// A long share ends in a whole line of stamps, so that the next begins on one. Mirrored by
// runtime/src/plan/rail/room.rs.
SYMHEAP_DEVICE u32 stamped(u32 vectors) { return vectors + (vectors >= 512 ? 8 : 1); }

// A block's vectors of one chunk, which fill the parts in runs of `part`.
struct RailCut {
  Range range;
  u32 part;
};

template <class T>
class RailChunk {
 public:
  // No block's `cut.part` is more than `longest`.
  SYMHEAP_DEVICE RailChunk(const Round& round, u32 number, RailCut cut, u32 longest)
      : round(round),
        number(number),
        range(cut.range),
        slot(number % round.args.flow.slots),
        stride(is_packets() ? stamped(longest * width()) : longest),
        part_(cut.part) {}

  const Round& round;
  const u32 number;
  const Range range;
  const u32 slot;
  const u32 stride;  // the vectors that a block has in a part

  SYMHEAP_DEVICE bool is_packets() const { return kHasData<T> && round.args.flow.is_packets; }
  SYMHEAP_DEVICE u32 pitch() const { return gridDim.x * stride; }

  // Block 0's share of a part of this rank's own, and of one that peers write.
  SYMHEAP_DEVICE Vec* own(u32 place) const {
    return at(round.args.rail.buffers, slot * round.args.flow.places + place);
  }
  SYMHEAP_DEVICE Vec* landing(u32 place) const {
    return at(round.args.flow.inbox, slot * round.args.flow.landings + place);
  }

  // From there to this block's.
  SYMHEAP_DEVICE u32 share() const { return blockIdx.x * stride; }

  // Neither half can look empty.
  SYMHEAP_DEVICE u64 stamp() const { return round.token() & 0x7fffffff7fffffff; }
  SYMHEAP_DEVICE Vec stamp_vector() const {
    const u32 low = u32(stamp()), high = u32(stamp() >> 32);
    return {low, high, low, high};
  }

  // These two take the domain's own data.
  SYMHEAP_DEVICE void store(u32 i, const Vec& v) const {
    Vec* const to = own(0) + offset(i);
    if (width() == 1) return store_vec(to, fit_to_travel(OnRail<T>::entering(v)));
    Vec low, high;
#pragma unroll
    for (u32 w = 0; w < 4; ++w) low.word[w] = v.word[w] & 0xffff, high.word[w] = v.word[w] >> 16;
    store_vec(to, low);
    store_vec(to + 1, high);
  }

  template <class Source>
  SYMHEAP_DEVICE void receive(Range part_of_range, const Source& source) const {
    transform(part_of_range, source, [&](u32 i, const Vec& v) { store(i, v); });
  }

  // A receiver awaits every vector of a packet, so stamps fill what the data leaves.
  SYMHEAP_DEVICE void add_stamps() const {
    if (!is_packets()) return;
#pragma unroll 1
    for (u32 part = 0; part < round.args.rail.parts; ++part) {
      Vec* const to = own(place_of(part)) + share();
      const u32 filled = range.part(part, part_).size() * width();
#pragma unroll 1
      for (u32 i = filled + threadIdx.x; i < stride; i += blockDim.x)
        store_vec(to + i, stamp_vector());
    }
  }

  // A source: what the schedule has made of the data of all domains.
  SYMHEAP_DEVICE auto result() const {
    const Vec* const parts = own(round.args.rail.result);
    return loaded<kLoadsInFlight / 2>([this, parts](u32 i) {
      const Vec* const from = parts + offset(i);
      Vec v = load_vec(from);
      if (width() == 1) return Vec(OnRail<T>::leaving(v));
      const Vec high = load_vec(from + 1);
#pragma unroll
      for (u32 w = 0; w < 4; ++w) v.word[w] |= high.word[w] << 16;
      return v;
    });
  }

 private:
  static SYMHEAP_DEVICE Vec fit_to_travel(const Vec& v) {
    return kHasSentinel<T> ? never_empty(v) : v;
  }

  // The vectors that one of the data takes up.
  SYMHEAP_DEVICE u32 width() const { return !kIsSummable<T> && is_packets() ? 2 : 1; }

  SYMHEAP_DEVICE Vec* at(const Area& area, u32 part) const {
    return round.current(area).on(round.args.rank, part * pitch());
  }

  // A schedule may keep its parts rotated, so that what it sends is contiguous.
  SYMHEAP_DEVICE u32 place_of(u32 part) const {
    const RailArgs& rail = round.args.rail;
    return part - rail.rotation + (part < rail.rotation ? rail.parts : 0);
  }

  SYMHEAP_DEVICE u32 offset(u32 i) const {
    const u32 index = i - range.begin, part = index / part_;
    return place_of(part) * pitch() + share() + (index - part * part_) * width();
  }

  const u32 part_;
};

}  // namespace symheap
