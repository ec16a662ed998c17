// The machine layer on the simulator, and the CUDA built-ins that kernels use.
//
// Each CUDA thread is a fiber. Whatever can block calls back into the scheduler. No standard header
// is included: they would triple the time to compile.
#pragma once

#include "arch/sim_host.cuh"

#define SYMHEAP_DEVICE inline

#define SYMHEAP_KERNEL(name, Args, max_threads)                       \
  static void name##_body(const Args& args);                          \
  extern "C" const symheap::u64 name##_argument_bytes = sizeof(Args); \
  extern "C" void name(symheap::sim::Lane* lane, const Args* args) {  \
    symheap::sim::lane = lane;                                        \
    name##_body(*args);                                               \
  }                                                                   \
  static void name##_body(const Args& args)

#define threadIdx (symheap::sim::lane->thread)
#define blockIdx (symheap::sim::lane->block)
#define blockDim (symheap::sim::lane->threads)
#define gridDim (symheap::sim::lane->blocks)

inline int __syncthreads_and(int vote) {
  return symheap::sim::suspend([=](auto* lane) { return lane->host->sync_block(lane, vote); });
}
inline void __syncthreads() { __syncthreads_and(true); }

template <class T>
inline T __shfl_sync(unsigned /*mask*/, T value, unsigned source) {
  const auto bits = __builtin_bit_cast(symheap::u32, value);
  return __builtin_bit_cast(T, symheap::sim::suspend([=](auto* lane) {
                              return lane->host->shuffle(lane, bits, source % symheap::kWarpLanes);
                            }));
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline float __frsqrt_rn(float value) { return float(1 / __builtin_sqrt(value)); }
inline double __dsqrt_rn(double value) { return __builtin_sqrt(value); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return symheap::u64(a) * b >> 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return unsigned((symheap::u64(high) << 32 | low) << shift % 32 >> 32);
}

template <class T>
inline T atomicAdd(T* target, T value) {
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
}
template <class T>
inline T atomicCAS(T* target, T expected, T value) {
  __atomic_compare_exchange_n(target, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
inline unsigned atomicInc(unsigned* target, unsigned last) {
  unsigned seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  for (unsigned before; (before = atomicCAS(target, seen, seen < last ? seen + 1 : 0)) != seen;)
    seen = before;
  return seen;
}
template <class T>
inline T atomicMin(T* target, T value) {
  T seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  for (T before; value < seen && (before = atomicCAS(target, seen, value)) != seen;) seen = before;
  return seen;
}
template <class T>
inline T atomicMax(T* target, T value) {
  T seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  for (T before; value > seen && (before = atomicCAS(target, seen, value)) != seen;) seen = before;
  return seen;
}

#include "arch/minifloat.cuh"

namespace symheap {

// A poll can cost a sleep here. A hostile run has no clock: it sees a deadlock for itself.
inline bool is_check_due(u32 spins) { return spins % 8 == 0 && !sim::lane->hostile; }

inline void fence(sim::Fence kind) {
  if (sim::lane->hostile) sim::lane->host->fence(sim::lane, kind);
}

template <class T>
inline T& shared_memory() {
  return *reinterpret_cast<T*>(sim::lane->shared_memory);
}

inline u64 pinned(u64 value) { return value; }

template <class Args>
inline void preload_arguments(const Args&) {}

// ---- Time and scheduling

inline u64 now_ns() { return sim::lane->host->now_ns(); }

inline void spin_hint(u32 spins) {
  sim::suspend([=](auto* lane) { lane->host->spin(lane, spins); });
}

// Kernels on a simulated stream never overlap.
inline void wait_for_previous_kernel() { fence(sim::Fence::kPreviousKernel); }
inline void release_next_kernel() {}

// ---- Data

// A misaligned access kills a CUDA context, so it must not pass here.
template <class T>
inline T* checked(const void* address) {
  if (reinterpret_cast<u64>(address) % sizeof(T) != 0) __builtin_trap();
  return static_cast<T*>(const_cast<void*>(address));
}

// True if the host has made the access.
template <class T>
inline bool is_taken_over(const void* address, T& data, sim::Operation operation) {
  operation.address = checked<T>(address), operation.data = &data, operation.bytes = sizeof(T);
  if (!sim::lane->observed) return false;
  sim::suspend([&](auto* lane) { lane->host->observe(lane, &operation); });
  return sim::lane->hostile;
}

#define SYMHEAP_CALLER sim::Line line = sim::Line::here()

template <class T>
inline T load_as(const void* from, const sim::Operation& how) {
  T value;
  return is_taken_over(from, value, how) ? value : *static_cast<const T*>(from);
}

template <class T>
inline void store_as(void* to, T value, const sim::Operation& how) {
  if (!is_taken_over(to, value, how)) *static_cast<T*>(to) = value;
}

template <class T>
inline T load_scalar(const void* from, SYMHEAP_CALLER) {
  return load_as<T>(from, {line, sim::Access::kLoad});
}

template <class T>
inline void store_scalar(void* to, T value, SYMHEAP_CALLER) {
  store_as(to, value, {line, sim::Access::kStore});
}

inline Vec load_vec(const void* from, SYMHEAP_CALLER) { return load_scalar<Vec>(from, line); }
inline void store_vec(void* to, const Vec& v, SYMHEAP_CALLER) { store_scalar(to, v, line); }
inline void stream_vec(void* to, const Vec& v, SYMHEAP_CALLER) { store_scalar(to, v, line); }

// ---- Data that shows its own arrival. A word at a time, since a GPU promises no more.

inline Vec load_vec_relaxed(const void* from, SYMHEAP_CALLER) {
  Vec v;
  if (is_taken_over(from, v, {line, sim::Access::kPoll})) return v;
  for (u32 w = 0; w < 4; ++w)
    v.word[w] = __atomic_load_n(checked<Vec>(from)->word + w, __ATOMIC_RELAXED);
  return v;
}

inline void store_vec_relaxed(void* to, Vec v, sim::Proxy proxy = {}, SYMHEAP_CALLER) {
  if (is_taken_over(to, v, {line, sim::Access::kPost, Order::kRelaxed, {}, proxy})) return;
  for (u32 w = 0; w < 4; ++w)
    __atomic_store_n(checked<Vec>(to)->word + w, v.word[w], __ATOMIC_RELAXED);
}

// ---- Between the blocks of one grid, which take turns on one thread

inline Tagged load_tagged(const Tagged* from, SYMHEAP_CALLER) {
  return load_as<Tagged>(from, {line, sim::Access::kPoll, Order::kRelaxed, sim::Reach::kGpu});
}

inline void store_tagged(Tagged* to, const Tagged& t, SYMHEAP_CALLER) {
  store_as(to, t, {line, sim::Access::kSignal, Order::kRelaxed, sim::Reach::kGpu});
}

// ---- Flags

template <Order kOrder>
inline u64 load_flag(const u64* flag, SYMHEAP_CALLER) {
  static_assert(kOrder != Order::kRelease);
  u64 value;
  if (is_taken_over(flag, value, {line, sim::Access::kPoll, kOrder, sim::Reach::kSystem}))
    return value;
  return __atomic_load_n(flag, kOrder == Order::kAcquire ? __ATOMIC_ACQUIRE : __ATOMIC_RELAXED);
}

template <Order kOrder>
inline void store_flag(u64* flag, u64 value, sim::Proxy proxy = {}, SYMHEAP_CALLER) {
  static_assert(kOrder != Order::kAcquire);
  if (is_taken_over(flag, value, {line, sim::Access::kSignal, kOrder, sim::Reach::kSystem, proxy}))
    return;
  __atomic_store_n(flag, value, kOrder == Order::kRelease ? __ATOMIC_RELEASE : __ATOMIC_RELAXED);
}

// ---- Bulk async copies. The target is spoilt at once, and filled only when someone waits for it.

class BulkBarrier {
 public:
  void open() { *this = {}, self_ = this; }
  void close(SYMHEAP_CALLER) {
    if (vectors_ != 0) sim::fail("a barrier is closed before its copy was awaited", line);
  }

  void start_copy(Vec* to, const Vec* from, u32 vectors, SYMHEAP_CALLER) {
    if (vectors_ != 0) sim::fail("a bulk copy starts before the last one was awaited", line);
    if (vectors == 0) sim::fail("a bulk copy is empty", line);
    sim::lane->host->use_stage(sim::lane, this, sim::StageUse::kRefill, &line);
    __builtin_memset(checked<Vec>(to), 0x7b, vectors * sizeof(Vec));
    for (u32 i = 0; i < vectors && sim::lane->hostile; ++i) {
      load_as<Vec>(from + i, {line, sim::Access::kProbe, Order::kRelaxed, {}, sim::Proxy::kBulk});
    }
    to_ = to, from_ = from, vectors_ = vectors;
  }

  bool has_landed(u32 n, SYMHEAP_CALLER) {
    if (self_ != this) sim::fail("a barrier is used before it is opened", line);
    if (landed_ % 2 != n % 2) {
      sim::lane->host->use_stage(sim::lane, this, sim::StageUse::kRead, &line);
      return true;
    }
    if (vectors_ == 0) return false;
    // The loads can switch fibers, and no other may land the copy again.
    const u32 vectors = vectors_;
    vectors_ = 0;
    for (u32 i = 0; i < vectors; ++i) to_[i] = load_vec(from_ + i);
    ++landed_;
    return false;
  }

 private:
  const BulkBarrier* self_ = nullptr;  // tells an open barrier from fresh shared memory
  Vec* to_ = nullptr;
  const Vec* from_ = nullptr;
  u32 vectors_ = 0, landed_ = 0;
};

inline void fence_bulk() { fence(sim::Fence::kBulk); }
inline void fence_bulk_shared() { fence(sim::Fence::kBulkShared); }

// ---- Network

template <class PutOf>
inline void put_each(u32 count, PutOf put_of, SYMHEAP_CALLER) {
  for (u32 n = threadIdx.x; n < count; n += blockDim.x) {
    const Put own = put_of(n);
    if (!own.is_sent) continue;
    const sim::Put put = {own.to,    own.from, own.vectors * sizeof(Vec), checked<u64>(own.flag),
                          own.value, own.pe};
    sim::lane->host->put(sim::lane, &put, &line);
  }
  __syncthreads();
}

// A hostile run takes the last count, and gives the count before.
inline bool is_last_block_at(u32* counter, SYMHEAP_CALLER) {
  const u32 last = gridDim.x - 1;
  u32 count = last;
  if (!is_taken_over(counter, count,
                     {line, sim::Access::kCount, Order::kRelease, sim::Reach::kGpu}))
    count = atomicInc(counter, last);
  return count == last;
}

inline void let_land(u64* word, u64 value, u32 pe) {
  sim::lane->host->let_land(sim::lane, checked<u64>(word), value, pe);
}

inline u64 start_errand(Errand) {
  sim::lane->is_transport_busy = sim::lane->hostile;
  return 0;
}

// In a hostile run it takes effect only at the second look, so only a real wait gets it. Otherwise
// it need do nothing: only collectives put, and their receivers wait for each.
inline bool is_done(Errand errand, u64) {
  if (sim::lane->is_transport_busy) return sim::lane->is_transport_busy = false;
  fence(errand == Errand::kCompletePuts ? sim::Fence::kPuts : sim::Fence::kArrivals);
  return true;
}

// ---- Conversions

inline float widen_f16(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16;
  const u32 shifted = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | shifted);
  // The product re-biases the exponent, and normalises a subnormal.
  return __uint_as_float(sign | __float_as_uint(__uint_as_float(shifted) * 0x1p112f));
}

inline u32 narrow(Bf16, float value) {
  if (value != value) return 0x7fff;
  const u32 bits = __float_as_uint(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 narrow(F16, float value) {
  if (value != value) return 0x7fff;
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  // Floats near 0.5 are 2^-24 apart, as f16 subnormals are, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (__float_as_uint(magnitude + 0.5f) & 0x7ff);
  const u32 bits = __float_as_uint(magnitude) - (112u << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

template <class T>
inline u32 narrow_pair(T type, float low, float high) {
  return narrow(type, low) | narrow(type, high) << 16;
}

inline float widen(F16, u32 bits) { return widen_f16(u16(bits)); }
inline float widen(Bf16, u32 bits) { return __uint_as_float(bits << 16); }

template <class T>
inline u32 add_pairs(T type, u32 a, u32 b) {
  return narrow_pair(type, widen(type, a) + widen(type, b),
                     widen(type, a >> 16) + widen(type, b >> 16));
}

template <bool kIsLeast, class T>
inline u32 extreme_pairs(T type, u32 a, u32 b) {
  const auto pick = [](float x, float y) {
    const bool is_below = x == y ? __float_as_uint(x) >> 31 : x < y;
    return x != x || (y == y && is_below == kIsLeast) ? x : y;
  };
  return narrow_pair(type, pick(widen(type, a), widen(type, b)),
                     pick(widen(type, a >> 16), widen(type, b >> 16)));
}

inline u32 narrow_pair(E4m3, float low, float high) {
  return narrow_e4m3_in_software(low) | narrow_e4m3_in_software(high) << 8;
}

// A GPU's products give NaNs without a sign; the host's do not.
template <u32 kCount>
inline u32 narrow_all(E2m1, const float (&values)[kCount]) {
  float as_on_gpu[kCount];
  for (u32 i = 0; i < kCount; ++i)
    as_on_gpu[i] = values[i] != values[i] ? fabsf(values[i]) : values[i];
  return narrow_e2m1_in_software(as_on_gpu);
}

inline float larger_magnitude(float a, float b) {
  if (a != a || b != b) return __uint_as_float(0x7fffffff);
  return fabsf(a) > fabsf(b) ? fabsf(a) : fabsf(b);
}

template <class T>
inline u32 larger_magnitudes(T type, u32 a, u32 b) {
  return narrow_pair(type, larger_magnitude(widen(type, a), widen(type, b)),
                     larger_magnitude(widen(type, a >> 16), widen(type, b >> 16)));
}

// ---- Multicast, through a simulated switch

template <class Visit>
inline void for_each_member(const void* address, Visit visit) {
  sim::Lane* const lane = sim::lane;
  for (u32 i = 0; char* member = lane->host->multicast_member(lane, address, i); ++i) visit(member);
}

template <class T>
struct Sum;

// The bits of a float that each type has room for.
constexpr u32 kept_bits(Bf16) { return ~0u << 16; }
constexpr u32 kept_bits(F16) { return ~0u << 13; }
constexpr u32 kept_bits(F32) { return ~0u; }

template <class T>
inline Vec multimem_load_reduce(T, const void* from, SYMHEAP_CALLER) {
  const sim::Operation how = {
      line, sim::Access::kLoad, Order::kRelaxed, {}, sim::Proxy::kMulticast};
  Sum<T> sum = Sum<T>::identity();
  for_each_member(from, [&](char* member) { sum.add(load_as<Vec>(member, how)); });
#ifdef SYMHEAP_SWITCH_TRUNCATES
  for (float& value : sum.lane) value = __uint_as_float(__float_as_uint(value) & kept_bits(T{}));
#endif
  return sum.rounded();
}

inline void multimem_store(void* to, const Vec& v, SYMHEAP_CALLER) {
  for_each_member(
      to, [&](char* member) { store_vec_relaxed(member, v, sim::Proxy::kMulticast, line); });
}

template <Order kOrder>
inline void multimem_store_flag(u64* flag, u64 value, SYMHEAP_CALLER) {
  for_each_member(flag, [=](char* member) {
    store_flag<kOrder>(reinterpret_cast<u64*>(member), value, sim::Proxy::kMulticast, line);
  });
}

inline void fence_alias() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  fence(sim::Fence::kAlias);
}

}  // namespace symheap
