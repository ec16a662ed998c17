// Rows, as an epilogue walks them.
//
// A row is cut into pieces of 32 vectors, one for each lane of a warp; its last may be short. A
// block takes a run of pieces, which may begin and end within rows, so that few rows still keep
// many SMs busy.
#pragma once

#include "epilogue/lanes.cuh"
#include "prims/tensor.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
struct EpilogueArgs {
  const char* residual;  // may be null
  char* residual_out;    // may then be `norm_out`
  const char* gamma;
  char* norm_out;  // may be null
  u8* quant_out;
  u8* scale_out;
  const float* scale_address;  // if null, `scale` holds the value
  float scale, eps, weight_bias, hidden_reciprocal;
  u32 scale_shape;  // as its quantiser says
  u32 hidden, row_vectors, row_pieces;
  u32 piece_reciprocal;  // 2^31 / row_pieces, rounded up
  u32 first_token, end_token, tokens;
  u32 batch_rows;    // rows whose pieces are counted together
  u32 block_pieces;  // the longest run
  u32 step_rows;     // 0 unless runs are whole rows, which epilogue/rows_in_registers.cuh takes
  u32 warp_pieces;   // 0 unless fast_path/epilogue.cuh can take the call
};

// One lane's vector.
struct Place {
  u32 piece, row;  // in the batch
  u32 token, column;
  u64 vector;  // in a whole array, if its rows are whole vectors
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

  // Of whole rows.
  SYMHEAP_DEVICE Run(const EpilogueArgs& args, Range tokens)
      : args_(args), first_token_(tokens.begin), pieces_{0, tokens.size() * args.row_pieces} {}

  SYMHEAP_DEVICE u32 first_token() const { return first_token_; }

  // The rows that it touches.
  SYMHEAP_DEVICE Range rows() const {
    return {row_of(pieces_.begin), pieces_.size() > 0 ? row_of(pieces_.end - 1) + 1 : 0};
  }

  // Its vectors, counted from the start of the batch.
  SYMHEAP_DEVICE Range vectors() const { return {start_of(pieces_.begin), start_of(pieces_.end)}; }

  SYMHEAP_DEVICE Range pieces() const { return pieces_; }

  // Whether no other block has a part of `row`.
  SYMHEAP_DEVICE bool owns(u32 row) const {
    return pieces_.begin <= row * args_.row_pieces && (row + 1) * args_.row_pieces <= pieces_.end;
  }

  SYMHEAP_DEVICE u32 row_of(u32 piece) const { return __umulhi(2 * piece, args_.piece_reciprocal); }

  SYMHEAP_DEVICE u32 first_column(u32 piece) const {
    return (piece - row_of(piece) * args_.row_pieces) * kWarpLanes;
  }

  // Gives each warp's pieces to `use(place, fetch(place))`, fetching `kBatch` at once. `ready()`
  // comes between the first fetches and the first use; if it fails, so does the walk.
  // `done(first, results)` gets what each batch's uses gave.
  template <u32 kBatch, class Fetch, class Ready, class Use, class Done>
  SYMHEAP_DEVICE bool walk(Fetch fetch, Ready ready, Use use, Done done) const {
    u32 first = pieces_.begin + threadIdx.x / kWarpLanes;
    decltype(fetch(Place{})) fetched[kBatch] = {};
    const auto fetch_batch = [&] {
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
        const Place at = place(first + k * warps());
        fetched[k] = {};
        if (at.piece < pieces_.end && at.exists) fetched[k] = fetch(at);
      }
    };
    fetch_batch();
    if (!ready()) return false;
#pragma unroll 1
    while (first < pieces_.end) {
      float results[kBatch] = {};
#pragma unroll
      for (u32 k = 0; k < kBatch; ++k) {
        if (first + k * warps() < pieces_.end)
          results[k] = use(place(first + k * warps()), fetched[k]);
      }
      done(first, results);
      first += kBatch * warps();
      if (first < pieces_.end) fetch_batch();
    }
    return true;
  }

  // A `done` that combines the results over each piece. One lane calls `post(piece, total)`.
  template <class Combine, class Post>
  SYMHEAP_DEVICE auto by_piece(Combine combine, Post post) const {
    return [this, combine, post](u32 first, const auto& results) {
      constexpr u32 kCount = sizeof(results) / sizeof(float);
      const float total = each_across_lanes<kCount>(results, combine);
      const u32 lane = threadIdx.x % kWarpLanes, piece = first + lane * warps();
      if (lane < kCount && piece < pieces_.end) post(piece, total);
    };
  }

  SYMHEAP_DEVICE Place place(u32 piece) const {
    const u32 row = row_of(piece), column = first_column(piece) + threadIdx.x % kWarpLanes;
    const u32 token = first_token_ + row;
    return {piece,
            row,
            token,
            column,
            u64(token) * args_.row_vectors + column,
            column < args_.row_vectors};
  }

 private:
  static SYMHEAP_DEVICE u32 warps() { return blockDim.x / kWarpLanes; }

  SYMHEAP_DEVICE u32 start_of(u32 piece) const {
    return row_of(piece) * args_.row_vectors + first_column(piece);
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

  // In an array whose elements have `kBits`.
  template <u32 kBits = 8 * kElementBytes>
  SYMHEAP_DEVICE u64 first_byte(Place at) const {
    if constexpr (kRagged) return (u64(at.token) * args.hidden + at.column * kLanes) * kBits / 8;
    return at.vector * (kLanes * kBits / 8);
  }

  SYMHEAP_DEVICE u32 elements(Place at) const {
    return least(args.hidden - at.column * kLanes, kLanes);
  }

  SYMHEAP_DEVICE Vec load(const char* array, Place at) const {
    const char* from = array + first_byte(at);
    return kRagged ? load_partial<T>(from, elements(at) * kElementBytes) : load_vec(from);
  }

  // Every row reads it, so it goes through L1.
  SYMHEAP_DEVICE Vec load_gamma(Place at) const {
    const char* from = args.gamma + at.column * sizeof(Vec);
    return kRagged ? load_partial<T>(from, elements(at) * kElementBytes) : load_scalar<Vec>(from);
  }

  SYMHEAP_DEVICE void store(char* array, Place at, const Vec& v) const {
    char* to = array + first_byte(at);
    kRagged ? store_partial<T>(to, v, elements(at) * kElementBytes) : store_vec(to, v);
  }

  // Zero past the end of a ragged row, where 0 x infinity would spoil its largest value.
  SYMHEAP_DEVICE Vec only_existing(Place at, Vec v) const {
    const u32 bytes = kRagged ? elements(at) * kElementBytes : sizeof(Vec);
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

}  // namespace symheap
