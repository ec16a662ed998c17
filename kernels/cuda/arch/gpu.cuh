// The machine layer on a GPU: all of the project's PTX.
#pragma once

#define SYMHEAP_DEVICE __device__ __forceinline__

// Opens a kernel that takes one struct, `args`. Two blocks of `max_threads` fit on an SM, so a
// dependent launch or a second communicator never keeps a block from becoming resident.
#define SYMHEAP_KERNEL(name, Args, max_threads)                \
  extern "C" __global__ void __launch_bounds__(max_threads, 2) \
      name(const __grid_constant__ Args args)

#include "arch/minifloat.cuh"

// Defined by nvshmem.cu, and linked in only where they are called.
extern "C" __device__ bool symheap_put_by_thread(void*, const void*, unsigned long long, void*,
                                                 unsigned long long, int);
extern "C" __device__ void symheap_put_by_block(void*, const void*, unsigned long long, void*,
                                                unsigned long long, int);
extern "C" __device__ unsigned long long symheap_start_errand(symheap::Errand);
extern "C" __device__ bool symheap_is_done(symheap::Errand, unsigned long long);

namespace symheap {

// A poll takes about half a microsecond, so a wait takes its slow path about every 0.1 ms.
SYMHEAP_DEVICE bool is_check_due(u32 spins) { return __builtin_expect(spins % 256 == 0, false); }

template <class T>
SYMHEAP_DEVICE T& shared_memory() {
  extern __shared__ __align__(256) char block_memory[];
  return *reinterpret_cast<T*>(block_memory);
}

// Makes the compiler keep `value` in registers from here on, rather than work it out where it is
// used: on a latency-bound path, or in every turn of a loop.
SYMHEAP_DEVICE u64 pinned(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// Brings a kernel's arguments into the constant cache, while it has nothing else to do. Otherwise
// each 64 bytes cost a miss where they are first used.
template <class Args>
SYMHEAP_DEVICE void preload_arguments(const Args& args) {
  u32 mixed = 0;
#pragma unroll
  for (u32 at = 0; at < sizeof(Args) / sizeof(u32); at += 16)
    mixed ^= reinterpret_cast<const u32*>(&args)[at];
  // A use that the assembler cannot remove, and that does no harm.
  if (mixed == 0x9e3779b9) __nanosleep(0);
}

// ---- Time and scheduling

SYMHEAP_DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Called after each failed poll; `spins` counts them from 1.
SYMHEAP_DEVICE void spin_hint(u32 /*spins*/) {}

// Programmatic dependent launch. Both do nothing in a kernel that was launched without it.
SYMHEAP_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

SYMHEAP_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Data. These accesses are weak: a flag must order them. Each byte is read once, so not via
// L1.

SYMHEAP_DEVICE Vec load_vec(const void* from) {
  Vec v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(from)
               : "memory");
  return v;
}

SYMHEAP_DEVICE void store_vec(void* to, const Vec& v) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

// For a long stream of data, which L2 should give up first.
SYMHEAP_DEVICE void stream_vec(void* to, const Vec& v) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.word[0]),
               "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

template <class T>
SYMHEAP_DEVICE T load_scalar(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
SYMHEAP_DEVICE void store_scalar(void* to, T value) {
  *static_cast<T*>(to) = value;
}

// ---- Data that shows its own arrival. Each 32-bit word is atomic; the vector as a whole is not.

SYMHEAP_DEVICE Vec load_vec_relaxed(const void* from) {
  Vec v;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(from)
               : "memory");
  return v;
}

SYMHEAP_DEVICE void store_vec_relaxed(void* to, const Vec& v) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.word[0]),
               "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

// ---- Between the blocks of one grid. PTX promises no atomic access above 64 bits, so each of two
// words holds half of the tag and the whole 32-bit value; if they differ in that, one is stale.

SYMHEAP_DEVICE Tagged load_tagged(const Tagged* from) {
  u64 low, high;
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(low), "=l"(high)
               : "l"(from)
               : "memory");
  const u64 tag = high << 32 | u32(low);
  return {low >> 32 == high >> 32 ? tag : tag ^ 0x5a5a5a5a5a5a5a5a, u32(low >> 32)};
}

SYMHEAP_DEVICE void store_tagged(Tagged* to, const Tagged& t) {
  const u64 value = t.value << 32;
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(value | u32(t.tag)),
               "l"(value | t.tag >> 32)
               : "memory");
}

// ---- Flags

template <Order kOrder>
SYMHEAP_DEVICE u64 load_flag(const u64* flag) {
  static_assert(kOrder != Order::kRelease);
  u64 value;
  if constexpr (kOrder == Order::kAcquire) {
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  }
  return value;
}

template <Order kOrder>
SYMHEAP_DEVICE void store_flag(u64* flag, u64 value) {
  static_assert(kOrder != Order::kAcquire);
  if constexpr (kOrder == Order::kRelease) {
    asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
  } else {
    asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
  }
}

// ---- Multicast (sm_90 and later). Undefined on an address that is not a multicast one.

#define SYMHEAP_LOAD_REDUCE(Type, form)                                                       \
  SYMHEAP_DEVICE Vec multimem_load_reduce(Type, const void* from) {                           \
    Vec v;                                                                                    \
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add." form " {%0, %1, %2, %3}, [%4];" \
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])         \
                 : "l"(from)                                                                  \
                 : "memory");                                                                 \
    return v;                                                                                 \
  }
SYMHEAP_LOAD_REDUCE(Bf16, "acc::f32.v4.bf16x2")
SYMHEAP_LOAD_REDUCE(F16, "acc::f32.v4.f16x2")
SYMHEAP_LOAD_REDUCE(F32, "v4.f32")
#undef SYMHEAP_LOAD_REDUCE

// PTX has no untyped vector form; the f32 one moves the bits unchanged.
SYMHEAP_DEVICE void multimem_store(void* to, const Vec& v) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]), "r"(v.word[3])
               : "memory");
}

template <Order kOrder>
SYMHEAP_DEVICE void multimem_store_flag(u64* flag, u64 value) {
  static_assert(kOrder != Order::kAcquire);
  if constexpr (kOrder == Order::kRelease) {
    asm volatile("multimem.st.release.sys.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
  } else {
    asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
  }
}

// Orders accesses that reach the same bytes through a multicast and an ordinary address.
SYMHEAP_DEVICE void fence_alias() { asm volatile("fence.proxy.alias;" ::: "memory"); }

// ---- Bulk async copies into shared memory (sm_90 and later)

// An mbarrier that one copy at a time completes. It lives in shared memory.
class BulkBarrier {
 public:
  SYMHEAP_DEVICE void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared(&state_)) : "memory");
  }
  SYMHEAP_DEVICE void close() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared(&state_)) : "memory");
  }

  SYMHEAP_DEVICE void start_copy(Vec* to, const Vec* from, u32 vectors) {
    const u32 bytes = vectors * sizeof(Vec), barrier = shared(&state_);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared(to)),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
  }

  // Whether copy number `n` on this barrier, counted from 0, has landed.
  SYMHEAP_DEVICE bool has_landed(u32 n) {
    u32 landed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(landed)
        : "r"(shared(&state_)), "r"(n & 1)
        : "memory");
    return landed;
  }

 private:
  static SYMHEAP_DEVICE u32 shared(const void* at) { return u32(__cvta_generic_to_shared(at)); }

  u64 state_;
};

// Orders ordinary accesses before the bulk copies that follow.
SYMHEAP_DEVICE void fence_bulk() { asm volatile("fence.proxy.async;" ::: "memory"); }

// The same for shared memory alone. A block barrier is not enough: it does not wait for a thread's
// loads, which a later bulk copy can then overtake.
SYMHEAP_DEVICE void fence_bulk_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Network. All addresses are this rank's own, in the symmetric heap; `pe` is NVSHMEM's number
// for a rank.

// The block issues `put_of(n)` for each n below `count`, and meets. It returns before the sources
// have been read. The block must have met since they were written.
template <class PutOf>
SYMHEAP_DEVICE void put_each(u32 count, PutOf put_of) {
  // A request to the transport takes a thread a microsecond or so, so each has its own.
  bool are_issued = true;
#pragma unroll 1
  for (u32 n = threadIdx.x; n < count; n += blockDim.x) {
    const Put put = put_of(n);
    if (!put.is_sent) continue;
    are_issued &= symheap_put_by_thread(put.to, put.from, put.vectors * sizeof(Vec), put.flag,
                                        put.value, put.pe);
  }
  if (__syncthreads_and(are_issued)) return;
#pragma unroll 1
  for (u32 n = 0; n < count; ++n) {
    const Put put = put_of(n);
    if (put.is_sent)
      symheap_put_by_block(put.to, put.from, put.vectors * sizeof(Vec), put.flag, put.value,
                           put.pe);
  }
}

// Counts this block at `counter`, which is 0 before the first and after the last. The last sees all
// that the others had seen and done.
SYMHEAP_DEVICE bool is_last_block_at(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(gridDim.x - 1)
               : "memory");
  return before == gridDim.x - 1;
}

// It goes before each poll for `value` at `word`, which `pe` puts. Only the simulator needs it.
SYMHEAP_DEVICE void let_land(u64* /*word*/, u64 /*value*/, u32 /*pe*/) {}

// Gives a ticket to poll `is_done` with. It is 0 if the errand is over already.
SYMHEAP_DEVICE u64 start_errand(Errand errand) { return symheap_start_errand(errand); }

SYMHEAP_DEVICE bool is_done(Errand errand, u64 ticket) {
  return ticket == 0 || symheap_is_done(errand, ticket);
}

// ---- Conversions. Narrowing rounds to nearest even and turns every NaN into 0x7fff.

SYMHEAP_DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

SYMHEAP_DEVICE u32 narrow_pair(F16, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SYMHEAP_DEVICE u32 narrow_pair(Bf16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The sums of two pairs. Rounding them to f32 first would give the same bits, because it has more
// than twice the precision.
SYMHEAP_DEVICE u32 add_pairs(F16, u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// a x 1 + b, since sm_80 has no addition for this type.
SYMHEAP_DEVICE u32 add_pairs(Bf16, u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(0x3f803f80));
  return a;
}

// The lesser or greater halves of two pairs. A NaN wins, and -0 is below +0.
#define SYMHEAP_EXTREME(Type, form)                                        \
  template <bool kIsLeast>                                                 \
  SYMHEAP_DEVICE u32 extreme_pairs(Type, u32 a, u32 b) {                   \
    if (kIsLeast) asm("min.NaN." form " %0, %0, %1;" : "+r"(a) : "r"(b));  \
    if (!kIsLeast) asm("max.NaN." form " %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                              \
  }
SYMHEAP_EXTREME(Bf16, "bf16x2")
SYMHEAP_EXTREME(F16, "f16x2")
#undef SYMHEAP_EXTREME

// This rounds to nearest even and saturates. The first value takes the low bits.
SYMHEAP_DEVICE u32 narrow_pair(E4m3, float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow_e4m3_in_software(low) | narrow_e4m3_in_software(high) << 8;
#endif
}

// The same for up to eight values, of which each NaN must be the result of a product.
template <u32 kCount>
SYMHEAP_DEVICE u32 narrow_all(E2m1, const float (&values)[kCount]) {
#if __CUDA_ARCH__ >= 1000
  u32 codes = 0;
#pragma unroll
  for (u32 i = 0; i < kCount; i += 2) {
    u32 pair;
    asm("{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %2; cvt.u32.u8 %0, t; }"
        : "=r"(pair)
        : "f"(values[i + 1]), "f"(values[i]));
    codes |= pair << 4 * i;
  }
  return codes;
#else
  return narrow_e2m1_in_software(values);
#endif
}

// A NaN wins, so that it reaches a scale.
SYMHEAP_DEVICE float larger_magnitude(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
}

// The same for two pairs, but of any sign.
#if __CUDA_ARCH__ >= 860
#define SYMHEAP_LARGER_PTX(form) "max.NaN.xorsign.abs." form " %0, %0, %1;"
#else
#define SYMHEAP_LARGER_PTX(form) \
  "{ .reg .b32 t; abs." form " %0, %0; abs." form " t, %1; max.NaN." form " %0, %0, t; }"
#endif
#define SYMHEAP_LARGER(Type, form)                           \
  SYMHEAP_DEVICE u32 larger_magnitudes(Type, u32 a, u32 b) { \
    asm(SYMHEAP_LARGER_PTX(form) : "+r"(a) : "r"(b));        \
    return a;                                                \
  }
SYMHEAP_LARGER(Bf16, "bf16x2")
SYMHEAP_LARGER(F16, "f16x2")
#undef SYMHEAP_LARGER
#undef SYMHEAP_LARGER_PTX

}  // namespace symheap
