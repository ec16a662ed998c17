// The card's engine: block b does the work in ring b, in order. ring.rs is the other side.

#include "arch/arch.cuh"

using namespace symheap;

struct Work {
  enum Kind : u64 { kCopy, kStore, kAdd, kSend, kSendFromHost } kind;
  u64 to, from_or_value, bytes;
};

struct Ring {
  alignas(128) u64 posted;
  alignas(128) u64 done;
  alignas(128) Work slots[RING_SLOTS];
};

struct Args {
  char* rings;
  u64 ring_bytes;
  char* heaps;
  u64 life_ns;
};

// The work that one trip to host memory fetches.
constexpr u32 kBatch = 64;

// The loads go to L2, since L1 may hold what an earlier put read from the same source.
template <class Unit>
__device__ void copy_as(char* to, const char* from, u64 bytes) {
  constexpr u32 kDepth = 8;
  const Unit* source = reinterpret_cast<const Unit*>(from) + threadIdx.x;
  Unit* target = reinterpret_cast<Unit*>(to) + threadIdx.x;
#pragma unroll 1
  for (long long left = bytes / sizeof(Unit) - threadIdx.x; left > 0; left -= kDepth * THREADS) {
    const u32 reach = left < kDepth * THREADS ? left : kDepth * THREADS;
    Unit units[kDepth] = {};
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k) {
      if (k * THREADS < reach) units[k] = __ldcg(source + k * THREADS);
    }
#pragma unroll
    for (u32 k = 0; k < kDepth; ++k) {
      if (k * THREADS < reach) target[k * THREADS] = units[k];
    }
    source += kDepth * THREADS, target += kDepth * THREADS;
  }
}

__device__ void copy(char* to, const char* from, u64 bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  if (bits % 16 == 0) return copy_as<uint4>(to, from, bytes);
  if (bits % 8 == 0) return copy_as<u64>(to, from, bytes);
  if (bits % 4 == 0) return copy_as<u32>(to, from, bytes);
  copy_as<u8>(to, from, bytes);
}

__device__ void store(char* to, u64 value, u64 bytes) {
  if (bytes == 8) *reinterpret_cast<volatile u64*>(to) = value;
  if (bytes == 4) *reinterpret_cast<volatile u32*>(to) = value;
  if (bytes == 2) *reinterpret_cast<volatile u16*>(to) = value;
  if (bytes == 1) *reinterpret_cast<volatile u8*>(to) = value;
}

__device__ void add(char* to, u64 value, u64 bytes) {
  if (bytes == 8) atomicAdd(reinterpret_cast<u64*>(to), value);
  if (bytes == 4) atomicAdd(reinterpret_cast<u32*>(to), u32(value));
}

// Ends by itself after `life_ns`, so that nothing is left spinning if its process dies.
SYMHEAP_KERNEL(serve, Args, THREADS) {
  __shared__ Work batch[kBatch];
  __shared__ u32 count;
  Ring& ring = *reinterpret_cast<Ring*>(args.rings + blockIdx.x * args.ring_bytes);
  const u64 end = now_ns() + args.life_ns;
  u64 done = load_flag<Order::kRelaxed>(&ring.done);
  while (true) {
    if (threadIdx.x == 0) {
      u64 waiting = 0;
      while (waiting == 0 && now_ns() < end)
        waiting = load_flag<Order::kAcquire>(&ring.posted) - done;
      count = waiting < kBatch ? waiting : kBatch;
    }
    __syncthreads();
    const u32 taken = count;
    if (taken == 0) return;
    if (threadIdx.x < 4 * taken) {
      const u64* slot = reinterpret_cast<u64*>(ring.slots + (done + threadIdx.x / 4) % RING_SLOTS);
      reinterpret_cast<u64*>(batch)[threadIdx.x] =
          load_flag<Order::kRelaxed>(slot + threadIdx.x % 4);
    }
    __syncthreads();
    for (u32 n = 0; n < taken; ++n) {
      const Work work = batch[n];
      char* const to = args.heaps + work.to;
      const bool is_send = work.kind >= Work::kSend;
      const char* const base = work.kind == Work::kSendFromHost ? args.rings : args.heaps;
      if (work.kind == Work::kCopy || is_send) copy(to, base + work.from_or_value, work.bytes);
      if (work.kind == Work::kStore && threadIdx.x == 0) store(to, work.from_or_value, work.bytes);
      if (work.kind == Work::kAdd && threadIdx.x == 0) add(to, work.from_or_value, work.bytes);
      // All ranks are on this GPU, so its scope is enough.
      __threadfence();
      __syncthreads();
      if (is_send && threadIdx.x == 0) store_flag<Order::kRelaxed>(&ring.done, done + n + 1);
    }
    done += taken;
    if (threadIdx.x == 0) store_flag<Order::kRelaxed>(&ring.done, done);
  }
}
