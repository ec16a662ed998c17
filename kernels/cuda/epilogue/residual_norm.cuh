// Residual, RMSNorm and quantisation of one block's run of pieces.
//
//   1. Add the residual to the sums and write that out. Post each piece's sum of squares.
//   2. For each row, collect all pieces' statistics and combine them.
//   3. Read back what step 1 wrote, still in L2, and normalise it. A quantiser that needs the row's
//      largest value goes through steps 2 and 3 once more.
//
// A thread reads back only what it wrote itself. No row is held in registers, so it can have any
// length. Statistics combine in an order that the row's length alone fixes, so its bits depend on
// neither the batch nor the grid.
//
// An `Exchange` carries the statistics: `post(which, piece, value)` and `take(which, piece,
// value&)`.
#pragma once

#include "epilogue/quantize.cuh"

namespace symheap {

// Mirrored by kernels/src/abi.rs.
constexpr u32 kMaxRunPieces = 512;

enum Statistic : u32 { kSquares, kLargest, kStatistics };

// The start of an epilogue's shared memory.
struct RowFactors {
  float of_row[kStatistics][kMaxRunPieces];
};

template <class Access, template <class> class Quant, class Exchange>
class ResidualNorm {
 public:
  SYMHEAP_DEVICE ResidualNorm(const EpilogueArgs& args, const Run& run, Exchange exchange)
      : args_(args), access_{args}, run_(run), exchange_(exchange) {}

  // `sums` is a source that places index. False if a statistic never came.
  template <class Source>
  [[nodiscard]] SYMHEAP_DEVICE bool apply(const Source& sums, bool pads) const {
    const Quant<Access> quant(args_);
    if (pads) quant.pad();
    add_residual(sums);
    const auto inverse_root = [&](float squares) {
      return 1.0f / __fsqrt_rn(squares / float(args_.hidden) + args_.eps);
    };
    if (!combine_rows(kSquares, Add{}, inverse_root)) return false;

    if constexpr (Quant<Access>::kScalesRows) {
      normalize(args_.norm_out, [&](Place at, const Values& y) {
        post(kLargest, at, largest_magnitude(y), LargerMagnitude{});
      });
      const auto row_scale = [](float largest) { return Quant<Access>::row_scale(largest); };
      if (!combine_rows(kLargest, LargerMagnitude{}, row_scale)) return false;
      normalize(nullptr,
                [&](Place at, const Values& y) { quant.store(at, y, factor(kLargest, at.row)); });
    } else {
      normalize(args_.norm_out, [&](Place at, const Values& y) { quant.store(at, y, 0); });
    }
    return true;
  }

 private:
  using Values = Sum<typename Access::Type>;
  // Each vector takes two loads.
  static constexpr u32 kBatch = kLoadsInFlight / 2;

  template <class First>
  struct Pair {
    First first;
    Vec second;
  };

  template <class Source>
  SYMHEAP_DEVICE void add_residual(const Source& sums) const {
    using Fetched = Pair<decltype(sums.fetch(Place{}))>;
    run_.template for_each<least(Source::kBatch, kBatch)>(
        [&](Place at) {
          // First, since fetching sums may already wait for them.
          const Vec residual = access_.load(args_.residual, at);
          return Fetched{sums.fetch(at), residual};
        },
        [&](Place at, const Fetched& fetched) {
          float squares = 0;
          if (at.exists) {
            Values z = Values::of(sums.finish(at, fetched.first));
            z.add(fetched.second);
            const Vec rounded = z.rounded();
            access_.store(args_.residual_out, at, rounded);
            z = Values::of(rounded);
#pragma unroll
            for (u32 i = 0; i < Values::kLanes; ++i) squares += z.lane[i] * z.lane[i];
          }
          post(kSquares, at, squares, Add{});
        });
  }

  template <class Use>
  SYMHEAP_DEVICE void normalize(char* norm_out, Use use) const {
    run_.template for_each<kBatch>(
        [&](Place at) {
          return Pair<Vec>{access_.load(args_.residual_out, at), access_.load_gamma(at)};
        },
        [&](Place at, const Pair<Vec>& fetched) {
          Values y = Values::of(fetched.first);
          const Values gamma = Values::of(fetched.second);
          const float inverse_root = factor(kSquares, at.row);
#pragma unroll
          for (u32 i = 0; i < Values::kLanes; ++i) {
            y.lane[i] = y.lane[i] * inverse_root * (args_.weight_bias + gamma.lane[i]);
          }
          const Vec rounded = access_.only_existing(at, y.rounded());
          if (at.exists && norm_out) access_.store(norm_out, at, rounded);
          use(at, Values::of(rounded));
        });
  }

  template <class Combine>
  SYMHEAP_DEVICE void post(Statistic which, Place at, float own, Combine combine) const {
    const float of_piece = across_lanes(own, kWarpLanes, combine);
    if (threadIdx.x % kWarpLanes == 0) exchange_.post(which, at.piece, of_piece);
  }

  // Sets each row's factor to `finish` of its statistic. A warp takes a row.
  template <class Combine, class Finish>
  SYMHEAP_DEVICE bool combine_rows(Statistic which, Combine combine, Finish finish) const {
    __syncthreads();
    bool ok = true;
#pragma unroll 1
    for (u32 row = run_.rows().begin + threadIdx.x / kWarpLanes; row < run_.rows().end;
         row += blockDim.x / kWarpLanes) {
      float total = 0, value = 0;
#pragma unroll 1
      for (u32 piece = threadIdx.x % kWarpLanes; piece < args_.row_pieces; piece += kWarpLanes) {
        ok = ok && exchange_.take(which, row * args_.row_pieces + piece, value);
        total = combine(total, value);
      }
      total = across_lanes(total, kWarpLanes, combine);
      if (threadIdx.x % kWarpLanes == 0) factor(which, row) = finish(total);
    }
    return __syncthreads_and(ok);
  }

  SYMHEAP_DEVICE float& factor(Statistic which, u32 row) const {
    return shared_memory<RowFactors>().of_row[which][row % kMaxRunPieces];
  }

  const EpilogueArgs& args_;
  const Access access_;
  const Run& run_;
  const Exchange exchange_;
};

}  // namespace symheap
