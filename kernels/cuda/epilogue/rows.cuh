// Rows, as an epilogue walks them.
//
// A row is cut into pieces of 32 vectors, one for each lane of a warp; its last may be short. A
// block takes a run of pieces, which may begin and end within rows, so that few rows still keep
// many SMs busy.
#pragma once

#include "prims/tensor.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct EpilogueArgs {
  const char* residual;
  char* residual_out;
  const char* gamma;
  char* norm_out;  // may be null
  u8* quant_out;
  u8* scale_out;
  const float* scale_address;  // if null, `scale` holds the value
  float scale, eps, weight_bias;
  u32 scale_shape;  // elements in an FP8 group, or rows in a tile of FP4 scales
  u32 hidden, row_vectors, row_pieces;
  u32 piece_reciprocal;  // 2^31 / row_pieces, rounded up
  u32 first_token, end_token, tokens;
  u32 batch_rows;    // rows whose pieces are counted together
  u32 block_pieces;  // the longest run
  u32 spare;
};

// One lane's vector.
struct Place {
  u32 piece, row;  // in the batch
  u32 token, column;
  bool exists;
};

// One block's run of pieces, in one batch of rows.
class Run {
 public:
  SYMHEAP_DEVICE Run(const EpilogueArgs& args, u32 batch, u32 number)
      : args_(args),
        first_token_(args.first_token + batch * args.batch_rows),
        pieces_(
            Range{0, least(args.batch_rows, args.end_token - first_token_) * args.row_pieces}.part(
                number, args.block_pieces)) {}

  SYMHEAP_DEVICE u32 first_token() const { return first_token_; }

  // The rows that it touches.
  SYMHEAP_DEVICE Range rows() const {
    return {row_of(pieces_.begin), pieces_.size() > 0 ? row_of(pieces_.end - 1) + 1 : 0};
  }

  // Its vectors, counted from the start of the batch.
  SYMHEAP_DEVICE Range vectors() const { return {start_of(pieces_.begin), start_of(pieces_.end)}; }

  // Calls `fetch(place)` where a vector exists, and `use(place, fetched)` in whole warps.
  template <u32 kBatch, class Fetch, class Use>
  SYMHEAP_DEVICE void for_each(Fetch fetch, Use use) const {
    const u32 warps = blockDim.x / kWarpLanes;
#pragma unroll 1
    for (u32 first = pieces_.begin + threadIdx.x / kWarpLanes; first < pieces_.end;
         first += kBatch * warps) {
      decltype(fetch(Place{})) fetched[kBatch] = {};
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
        const Place at = place(first + k * warps);
        if (at.piece < pieces_.end && at.exists) fetched[k] = fetch(at);
      }
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
        if (first + k * warps < pieces_.end) use(place(first + k * warps), fetched[k]);
      }
    }
  }

 private:
  SYMHEAP_DEVICE u32 row_of(u32 piece) const {
    return u32(u64(piece) * args_.piece_reciprocal >> 31);
  }

  SYMHEAP_DEVICE u32 first_column(u32 piece) const {
    return (piece - row_of(piece) * args_.row_pieces) * kWarpLanes;
  }

  SYMHEAP_DEVICE u32 start_of(u32 piece) const {
    return row_of(piece) * args_.row_vectors + first_column(piece);
  }

  SYMHEAP_DEVICE Place place(u32 piece) const {
    const u32 row = row_of(piece), column = first_column(piece) + threadIdx.x % kWarpLanes;
    return {piece, row, first_token_ + row, column, column < args_.row_vectors};
  }

  const EpilogueArgs& args_;
  const u32 first_token_;
  const Range pieces_;
};

// Accesses to [tokens, hidden] arrays. Ragged ones may lie anywhere and end within a vector.
template <class T, bool kRagged>
struct RowAccess {
  using Type = T;
  static constexpr u32 kLanes = Sum<T>::kLanes, kElementBytes = sizeof(Vec) / kLanes;

  const EpilogueArgs& args;

  SYMHEAP_DEVICE u64 first_element(Place at) const {
    return u64(at.token) * args.hidden + at.column * kLanes;
  }
  SYMHEAP_DEVICE u32 elements(Place at) const {
    return least(args.hidden - at.column * kLanes, kLanes);
  }

  SYMHEAP_DEVICE Vec load(const char* array, Place at) const {
    const char* from = array + first_element(at) * kElementBytes;
    return kRagged ? load_partial<T>(from, elements(at) * kElementBytes) : load_vec(from);
  }

  // Every row reads it, so it goes through L1.
  SYMHEAP_DEVICE Vec load_gamma(Place at) const {
    const char* from = args.gamma + at.column * sizeof(Vec);
    return kRagged ? load_partial<T>(from, elements(at) * kElementBytes) : load_scalar<Vec>(from);
  }

  SYMHEAP_DEVICE void store(char* array, Place at, const Vec& v) const {
    char* to = array + first_element(at) * kElementBytes;
    kRagged ? store_partial<T>(to, v, elements(at) * kElementBytes) : store_vec(to, v);
  }

  // Zero past the end of the row, where 0 x infinity would spoil its largest value.
  SYMHEAP_DEVICE Vec only_existing(Place at, Vec v) const {
    const u32 bytes = !at.exists ? 0 : kRagged ? elements(at) * kElementBytes : sizeof(Vec);
#pragma unroll
    for (u32 w = 0; w < 4; ++w) v.word[w] &= bytes >= 4 * w + 4 ? ~0u : bytes > 4 * w ? 0xffff : 0;
    return v;
  }

  // The low `bytes` of `bits`; all of them unless ragged.
  template <class Bits>
  static SYMHEAP_DEVICE void store_bytes(u8* to, Bits bits, u32 bytes = sizeof(Bits)) {
    if constexpr (kRagged) {
      for (u32 at = 0; at < bytes; ++at) store_scalar(to + at, u8(bits >> 8 * at));
    } else {
      store_scalar(to, bits);
    }
  }
};

// Combines the values of each run of `lanes` lanes, a power of two, and gives all of them the
// result.
template <class Combine>
SYMHEAP_DEVICE float across_lanes(float value, u32 lanes, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

struct Add {
  SYMHEAP_DEVICE float operator()(float a, float b) const { return a + b; }
};

// Compares bits, so that a NaN wins and reaches the scale.
struct LargerMagnitude {
  SYMHEAP_DEVICE float operator()(float a, float b) const {
    const u32 x = __float_as_uint(a) & 0x7fffffff, y = __float_as_uint(b) & 0x7fffffff;
    return __uint_as_float(x > y ? x : y);
  }
};

}  // namespace symheap
