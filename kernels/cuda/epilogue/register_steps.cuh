// The steps of an epilogue whose vectors stay in registers, which rows_in_registers.cuh and the
// fast path share. They differ in how they come by a row's statistics.
//
// Whole warps call each step. `slots.for_each(visit)` calls `visit(k, place)` for the warp's
// pieces, and `held[k]` is the thread's vector at that place.
#pragma once

#include "epilogue/residual_norm.cuh"

namespace symheap {

// Unless the norm will take their place.
template <class Norm, class ThreadSlots, u32 kCount>
SYMHEAP_DEVICE void store_residuals(const Norm& norm, const ThreadSlots& slots,
                                    const Vec (&held)[kCount]) {
  if (norm.access.args.residual_out == norm.access.args.norm_out) return;
  slots.for_each([&](u32 k, Place at) { norm.store_residual(at, held[k]); });
}

// Replaces z by y, and stores that. `largest[k]` becomes its largest magnitude.
template <class Norm, class ThreadSlots, class WeightsOf, u32 kCount>
SYMHEAP_DEVICE void normalize_and_store(const Norm& norm, const ThreadSlots& slots,
                                        WeightsOf weights_of, float inverse_root,
                                        Vec (&held)[kCount], float (&largest)[kCount]) {
  slots.for_each([&](u32 k, Place at) {
    held[k] = norm.normalized(at, held[k], weights_of(k), inverse_root);
    norm.store_norm(at, held[k]);
    largest[k] = norm.largest(at, held[k]);
  });
}

}  // namespace symheap
