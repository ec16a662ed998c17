// The epilogue as the fast path's output.
//
// A warp holds `warp_pieces` neighbouring pieces of one row in registers, so it works out one place
// and one inverse root.
#pragma once

#include "epilogue/fused.cuh"
#include "epilogue/register_steps.cuh"
#include "fast_path/call.cuh"

namespace symheap {

template <u32 kCount>
class RowSlots {
 public:
  static constexpr u32 kVectors = kCount;

  SYMHEAP_DEVICE explicit RowSlots(const FusedArgs& args) : RowSlots(args.epilogue) {}

  const Run run;
  const Extent extent;

  SYMHEAP_DEVICE bool fit(const FusedArgs& args) const {
    return Range{1, kVectors + 1}.holds(args.epilogue.warp_pieces);
  }
  SYMHEAP_DEVICE u32 stride() const { return kWarpLanes; }
  SYMHEAP_DEVICE u32 index(u32 k) const { return index_ + k * stride(); }
  SYMHEAP_DEVICE bool has(u32 k) const { return int(k * stride()) < columns_; }

  // Those of this warp.
  SYMHEAP_DEVICE u32 pieces() const { return pieces_; }

  SYMHEAP_DEVICE Place place(u32 k) const {
    const u32 skipped = k * stride();
    return {first_.piece + k,        first_.row, first_.token, first_.column + skipped,
            first_.vector + skipped, has(k)};
  }

  // Whole warps call `visit(k, place)` for their pieces.
  template <class Visit>
  SYMHEAP_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (u32 k = 0; k < kVectors; ++k) {
      if (k < pieces_) visit(k, place(k));
    }
  }

 private:
  SYMHEAP_DEVICE explicit RowSlots(const EpilogueArgs& args)
      : run(args, 0, blockIdx.x),
        extent(extent_of(run, args)),
        first_(run.place(run.pieces().begin + threadIdx.x / kWarpLanes * args.warp_pieces)),
        index_(first_.row * args.row_vectors + first_.column - run.vectors().begin),
        pieces_(first_.piece < run.pieces().end ? args.warp_pieces : 0),
        columns_(least<int>(pieces_ * kWarpLanes, args.row_vectors - first_.column)) {}

  const Place first_;
  const u32 index_, pieces_;
  const int columns_;  // from this thread's first on
};

template <class Access, class Quant, u32 kVectors>
class ToEpilogue {
 public:
  using ThreadSlots = RowSlots<kVectors>;
  using Half = ToEpilogue<Access, Quant, kVectors / 2>;
  static constexpr u32 kSharedBytes = sizeof(RunStatistics);

  SYMHEAP_DEVICE ToEpilogue(const FusedArgs& args, const Round& round, const ThreadSlots& slots)
      : args_(args.epilogue),
        slots_(slots),
        rows_(args.epilogue, slots.run, {round, args.statistics}) {}

  SYMHEAP_DEVICE void load_ahead() {
    slots_.for_each([&](u32 k, Place at) {
      if (at.exists) residual_[k] = norm_.load_residual(at);
    });
    quant_.pad();
  }

  SYMHEAP_DEVICE bool take(Vec (&held)[kVectors]) const {
    float own[kVectors] = {}, total = 0;
    slots_.for_each([&](u32 k, Place at) {
      if (at.exists) held[k] = norm_.add(held[k], residual_[k]), own[k] = norm_.squares(held[k]);
    });
    post(kSquares, own, Add{});
    Vec gamma[kVectors] = {};
    const auto load_gamma = [&](u32 k, Place at) {
      if (at.exists) gamma[k] = norm_.access.load_gamma(at);
    };
    // During the wait, unless it would then spill.
    if (kVectors <= 2) slots_.for_each(load_gamma);
    store_residuals(norm_, slots_, held);
    bool ok = collect(kSquares, Add{}, total);
    if (kVectors > 2) slots_.for_each(load_gamma);

    const float inverse_root = norm_.inverse_root(total);
    const auto weights_of = [&](u32 k) { return norm_.weights(gamma[k]); };
    normalize_and_store(norm_, slots_, weights_of, inverse_root, held, own);
    float row_scale = 0;
    if constexpr (Quant::kScalesRows) {
      post(kLargest, own, LargerMagnitude{});
      ok = collect(kLargest, LargerMagnitude{}, total) && ok;
      row_scale = Quant::row_scale(total);
    }
    slots_.for_each([&](u32 k, Place at) {
      if constexpr (Quant::kStoresTwo && kVectors > 1) {
        if (k % 2 == 0) quant_.store_two({at, slots_.place(k + 1)}, {held[k], held[k | 1]});
      } else {
        quant_.store(at, held[k], row_scale);
      }
    });
    return ok;
  }

 private:
  template <class Combine>
  SYMHEAP_DEVICE void post(Statistic which, const float* own, Combine combine) const {
    const float of_piece = each_across_lanes<kVectors>(own, combine);
    const u32 lane = threadIdx.x % kWarpLanes;
    const Place first = slots_.place(0);
    if (lane < slots_.pieces()) rows_.post(which, first.row, first.piece + lane, of_piece);
  }

  template <class Combine>
  SYMHEAP_DEVICE bool collect(Statistic which, Combine combine, float& total) const {
    __syncthreads();
    return slots_.pieces() == 0 || rows_.over_row(which, slots_.place(0).row, combine, total);
  }

  const EpilogueArgs& args_;
  const ThreadSlots& slots_;
  const RowTotals<BetweenBlocks> rows_;
  const ResidualNorm<Access> norm_{{args_}};
  const Quant quant_{args_};
  Vec residual_[kVectors] = {};
};

}  // namespace symheap
