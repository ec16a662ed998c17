// The epilogue for any run of pieces, which may begin and end within rows of any length.
//
//   1. Add the residual to the sums and write that out. Post each piece's sum of squares.
//   2. For each row, collect all pieces' statistics and combine them.
//   3. Read back what step 1 wrote, still in L2, and normalise it. A quantiser that needs the row's
//      largest value goes through steps 2 and 3 once more.
//
// A thread reads back only what it wrote itself. Keeping that in shared memory is slower: it takes
// the L1 space that loads in flight need.
//
// An `Exchange` carries the statistics of rows that several blocks share: `post(which, piece,
// value)` and `take(which, piece, value&)`.
#pragma once

#include "epilogue/residual_norm.cuh"

namespace symheap {

// A warp fetches up to `kBatch` pieces at once, a power of two.
template <class Access, class Exchange, u32 kBatch>
class TwoPasses {
 public:
  SYMHEAP_DEVICE TwoPasses(const EpilogueArgs& args, const Run& run, Exchange exchange)
      : args_(args), norm_{{args}}, run_(run), exchange_(exchange) {}

  // `sums` is a source that places index. False if a statistic never came.
  template <class Quant, class Source>
  [[nodiscard]] SYMHEAP_DEVICE bool apply(const Quant& quant, const Source& sums) const {
    add_residual(sums);
    const auto inverse_roots = [&] {
      return combine_rows(kSquares, Add{},
                          [&](float squares) { return norm_.inverse_root(squares); });
    };
    const auto nothing = [](u32, const auto&) {};
    if constexpr (Quant::kScalesRows) {
      const auto measure = [&](Place at, const Vec& y) {
        norm_.store_norm(at, y);
        return norm_.largest(at, y);
      };
      const auto row_scales = [&] {
        return combine_rows(kLargest, LargerMagnitude{},
                            [](float largest) { return Quant::row_scale(largest); });
      };
      const auto quantize = [&](Place at, const Vec& y) {
        quant.store(at, y, of_row(kLargest, at.row));
        return 0.0f;
      };
      return normalize(inverse_roots, measure, run_.by_piece(LargerMagnitude{}, post(kLargest))) &&
             normalize(row_scales, quantize, nothing);
    } else {
      const auto store = [&](Place at, const Vec& y) {
        norm_.store_norm(at, y);
        quant.store(at, y, 0);
        return 0.0f;
      };
      return normalize(inverse_roots, store, nothing);
    }
  }

 private:
  template <class Second>
  struct Pair {
    Vec first;
    Second second;
  };

  template <class Source>
  SYMHEAP_DEVICE void add_residual(const Source& source) const {
    const Deferred<Source> sums{source};
    using Fetched = Pair<decltype(sums.fetch(Place{}))>;
    // The residual first, since fetching sums may already wait for them.
    const auto fetch = [&](Place at) {
      return Fetched{norm_.access.load(args_.residual, at), sums.fetch(at)};
    };
    const auto add = [&](Place at, const Fetched& fetched) {
      if (!at.exists) return 0.0f;
      const Vec z = norm_.add(sums.finish(at, fetched.second), fetched.first);
      norm_.store_residual(at, z);
      return norm_.squares(z);
    };
    run_.template walk<Source::kBatch >= 6   ? kBatch
                       : Source::kBatch >= 4 ? 2
                                             : 1>(
        fetch, [] { return true; }, add, run_.by_piece(Add{}, post(kSquares)));
  }

  // Walks the run with `use(place, y)`.
  template <class Ready, class Use, class Done>
  SYMHEAP_DEVICE bool normalize(Ready ready, Use use, Done done) const {
    const auto fetch = [&](Place at) {
      return Pair<Vec>{norm_.access.load(args_.residual_out, at), norm_.access.load_gamma(at)};
    };
    const auto scale = [&](Place at, const Pair<Vec>& fetched) {
      return use(at, norm_.normalized(at, fetched.first, norm_.weights(fetched.second),
                                      of_row(kSquares, at.row)));
    };
    return run_.template walk<kBatch>(fetch, ready, scale, done);
  }

  SYMHEAP_DEVICE auto post(Statistic which) const {
    return [this, which](u32 piece, float value) {
      of_piece(which, piece) = value;
      if (!run_.owns(run_.row_of(piece))) exchange_.post(which, piece, value);
    };
  }

  // Sets each row's value to `finish` of its statistic. A warp takes a row.
  template <class Combine, class Finish>
  SYMHEAP_DEVICE bool combine_rows(Statistic which, Combine combine, Finish finish) const {
    __syncthreads();
    bool ok = true;
#pragma unroll 1
    for (u32 row = run_.rows().begin + threadIdx.x / kWarpLanes; row < run_.rows().end;
         row += blockDim.x / kWarpLanes) {
      float total = 0, value = 0;
#pragma unroll 1
      for (u32 piece = row * args_.row_pieces + threadIdx.x % kWarpLanes;
           piece < (row + 1) * args_.row_pieces; piece += kWarpLanes) {
        if (run_.pieces().holds(piece)) {
          value = of_piece(which, piece);
        } else {
          ok = ok && exchange_.take(which, piece, value);
        }
        total = combine(total, value);
      }
      total = across_lanes(total, kWarpLanes, combine);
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
  const ResidualNorm<Access> norm_;
  const Run& run_;
  const Exchange exchange_;
};

}  // namespace symheap
