// The machine layer. gpu.cuh and sim.cuh define the same names; nothing above them knows which ran.
#pragma once

#include "arch/errand.cuh"

namespace symheap {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The unit of every bulk access: 16 bytes.
struct alignas(16) Vec {
  u32 word[4];
};

// Element types. They are tags: data stays in `Vec`s until prims/element.cuh widens it.
struct Bf16 {};
struct F16 {};
struct F32 {};
struct Byte {};

// Memory order of a flag access, always at system scope.
enum class Order { kRelaxed, kAcquire, kRelease };

// A 32-bit value with the tag of the round that wrote it. One access moves both.
struct alignas(16) Tagged {
  u64 tag, value;
};

constexpr u32 kWarpLanes = 32;

// A write into the heap of `pe`, which then sets `flag` there, if there is one. Addresses are this
// rank's own.
struct Put {
  bool is_sent;
  Vec* to;
  const Vec* from;
  u32 vectors;
  u64* flag;
  u64 value;
  u32 pe;
};

}  // namespace symheap

#ifdef SYMHEAP_SIM
#include "arch/sim.cuh"
#else
#include "arch/gpu.cuh"
#endif

namespace symheap {

// `put_each` of one put.
SYMHEAP_DEVICE void put_signal(Vec* to, const Vec* from, u32 vectors, u64* flag, u64 value,
                               u32 pe) {
  put_each(1, [=](u32) { return Put{true, to, from, vectors, flag, value, pe}; });
}

// Whether `pe` has set `flag` to `value`. An acquire of a put's signal, and then
// `Errand::kShowArrivals`, must come before its data is read.
SYMHEAP_DEVICE bool test_signal(u64* flag, u64 value, u32 pe) {
  let_land(flag, value, pe);
  return load_flag<Order::kRelaxed>(flag) == value;
}

}  // namespace symheap
