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

}  // namespace symheap

#ifdef SYMHEAP_SIM
#include "arch/sim.cuh"
#else
#include "arch/gpu.cuh"
#endif
