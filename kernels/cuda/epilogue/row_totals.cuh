// Statistics of the rows that a run touches, from those of their pieces.
//
// An `Exchange` carries them where several blocks share a row: `post(which, piece, value)` and
// `take(which, piece, value&)`.
#pragma once

#include "epilogue/residual_norm.cuh"

namespace symheap {

// For runs of whole rows.
struct NoSharedRows {
  SYMHEAP_DEVICE void post(Statistic, u32, float) const {}
  SYMHEAP_DEVICE bool take(Statistic, u32, float&) const { return false; }
};

template <class Exchange>
class RowTotals {
 public:
  SYMHEAP_DEVICE RowTotals(const EpilogueArgs& args, const Run& run, Exchange exchange)
      : args_(args), run_(run), exchange_(exchange) {}

  SYMHEAP_DEVICE void post(Statistic which, u32 row, u32 piece, float value) const {
    of_piece(which, piece) = value;
    if (!run_.owns(row)) exchange_.post(which, piece, value);
  }

  // A `done` for `Run::walk` that posts each piece's statistic.
  template <class Combine>
  SYMHEAP_DEVICE auto by_piece(Statistic which, Combine combine) const {
    return run_.by_piece(combine, [this, which](u32 piece, float value) {
      post(which, run_.row_of(piece), piece, value);
    });
  }

  // A whole warp calls it, once the block has met after posting. False if a statistic never came.
  template <class Combine>
  [[nodiscard]] SYMHEAP_DEVICE bool over_row(Statistic which, u32 row, Combine combine,
                                             float& total) const {
    bool ok = true;
    float own = 0, value = 0;
#pragma unroll 1
    for (u32 piece = row * args_.row_pieces + threadIdx.x % kWarpLanes;
         piece < (row + 1) * args_.row_pieces; piece += kWarpLanes) {
      if (run_.pieces().holds(piece)) {
        value = of_piece(which, piece);
      } else {
        ok = ok && exchange_.take(which, piece, value);
      }
      own = combine(own, value);
    }
    total = across_lanes(own, kWarpLanes, combine);
    return ok;
  }

  // The same for all rows, by the whole block.
  template <class Norm>
  [[nodiscard]] SYMHEAP_DEVICE bool find_inverse_roots(const Norm& norm) const {
    return combine_rows(kSquares, Add{}, [&](float squares) { return norm.inverse_root(squares); });
  }

  template <class Quant>
  [[nodiscard]] SYMHEAP_DEVICE bool find_scales(const Quant&) const {
    return combine_rows(kLargest, LargerMagnitude{},
                        [](float largest) { return Quant::row_scale(largest); });
  }

  // What they found.
  SYMHEAP_DEVICE float of(Statistic which, Place at) const { return of_row(which, at.row); }

 private:
  // Sets each row's value to `finish` of its statistic. A warp takes a row.
  template <class Combine, class Finish>
  SYMHEAP_DEVICE bool combine_rows(Statistic which, Combine combine, Finish finish) const {
    __syncthreads();
    bool ok = true;
#pragma unroll 1
    for (u32 row = run_.rows().begin + threadIdx.x / kWarpLanes; row < run_.rows().end;
         row += blockDim.x / kWarpLanes) {
      float total;
      ok &= over_row(which, row, combine, total);
      if (threadIdx.x % kWarpLanes == 0) of_row(which, row) = finish(total);
    }
    return __syncthreads_and(ok);
  }

  SYMHEAP_DEVICE float& of_row(Statistic which, u32 row) const {
    return shared_memory<RunStatistics>().of_row[which][row % kMaxRunPieces];
  }

  SYMHEAP_DEVICE float& of_piece(Statistic which, u32 piece) const {
    return shared_memory<RunStatistics>().of_piece[which][piece - run_.pieces().begin];
  }

  const EpilogueArgs& args_;
  const Run& run_;
  const Exchange exchange_;
};

}  // namespace symheap
