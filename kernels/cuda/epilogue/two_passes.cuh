// The epilogue for any run of pieces, which may begin and end within rows of any length.
//
//   1. Add the residual to the sums and write that out. Post each piece's sum of squares.
//   2. For each row, collect all pieces' statistics and combine them.
//   3. Read back what step 1 wrote, still in L2, and normalise it. A quantiser that needs the row's
//      largest value goes through steps 2 and 3 once more.
//
// A thread reads back only what it wrote itself. Keeping that in shared memory is slower: it takes
// the L1 space that loads in flight need.
#pragma once

#include "epilogue/row_totals.cuh"

namespace symheap {

// A warp fetches up to `kBatch` pieces at once, a power of two.
template <class Access, class Exchange, u32 kBatch>
class TwoPasses {
 public:
  SYMHEAP_DEVICE TwoPasses(const EpilogueArgs& args, const Run& run, Exchange exchange)
      : args_(args), norm_{{args}}, run_(run), rows_(args, run, exchange) {}

  // `sums` is a source that places index. False if a statistic never came.
  template <class Quant, class Source>
  [[nodiscard]] SYMHEAP_DEVICE bool apply(const Quant& quant, const Source& sums) const {
    add_residual(sums);
    const auto inverse_roots = [&] { return rows_.find_inverse_roots(norm_); };
    return write_outputs(quant, inverse_roots, [&](auto ready, auto use, auto done) {
      return normalize(ready, use, done);
    });
  }

  // Only step 3's stores, for a run of whole rows that are already normalised.
  template <class Quant, class Source>
  SYMHEAP_DEVICE void deliver(const Quant& quant, const Source& rows) const {
    const auto fetch = [&](Place at) { return rows.fetch(at); };
    (void)write_outputs(
        quant, [] { return true; },
        [&](auto ready, auto use, auto done) {
          return run_.template walk<2 * kBatch>(fetch, ready, use, done);
        });
  }

 private:
  // `walk(ready, use, done)` is `Run::walk` with `use(place, y)`. Its first walk waits for `ready`.
  template <class Quant, class Ready, class Walk>
  SYMHEAP_DEVICE bool write_outputs(const Quant& quant, Ready ready, Walk walk) const {
    const auto nothing = [](u32, const auto&) {};
    if constexpr (Quant::kScalesRows) {
      const auto measure = [&](Place at, const Vec& y) {
        norm_.store_norm(at, y);
        return norm_.largest(at, y);
      };
      const auto row_scales = [&] { return rows_.find_scales(quant); };
      const auto quantize = [&](Place at, const Vec& y) {
        quant.store(at, y, rows_.of(kLargest, at));
        return 0.0f;
      };
      return walk(ready, measure, rows_.by_piece(kLargest, LargerMagnitude{})) &&
             walk(row_scales, quantize, nothing);
    } else {
      const auto store = [&](Place at, const Vec& y) {
        norm_.store_norm(at, y);
        quant.store(at, y, 0);
        return 0.0f;
      };
      return walk(ready, store, nothing);
    }
  }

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
    const auto fetch = [&](Place at) { return Fetched{norm_.load_residual(at), sums.fetch(at)}; };
    const auto add = [&](Place at, const Fetched& fetched) {
      if (!at.exists) return 0.0f;
      const Vec z = norm_.add(sums.finish(at, fetched.second), fetched.first);
      norm_.store_residual(at, z);
      return norm_.squares(z);
    };
    run_.template walk<Source::kBatch >= 6   ? kBatch
                       : Source::kBatch >= 4 ? 2
                                             : 1>(
        fetch, [] { return true; }, add, rows_.by_piece(kSquares, Add{}));
  }

  // Walks the run with `use(place, y)`.
  template <class Ready, class Use, class Done>
  SYMHEAP_DEVICE bool normalize(Ready ready, Use use, Done done) const {
    const auto fetch = [&](Place at) {
      return Pair<Vec>{norm_.access.load(args_.residual_out, at), norm_.access.load_gamma(at)};
    };
    const auto scale = [&](Place at, const Pair<Vec>& fetched) {
      return use(at, norm_.normalized(at, fetched.first, norm_.weights(fetched.second),
                                      rows_.of(kSquares, at)));
    };
    return run_.template walk<kBatch>(fetch, ready, scale, done);
  }

  const EpilogueArgs& args_;
  const ResidualNorm<Access> norm_;
  const Run& run_;
  const RowTotals<Exchange> rows_;
};

}  // namespace symheap
