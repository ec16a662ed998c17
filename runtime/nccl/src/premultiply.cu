// Multiplies a rank's input by its scalar, ahead of a sum. Each product is rounded to the element
// type, as in NCCL. The host defines ELEMENT.
#include "prims/reduce.cuh"

using namespace symheap;

struct Args {
  const u8* input;
  Vec* output;       // padded to whole vectors
  const u8* scalar;  // on the device, or null
  u64 immediate;     // the scalar's bytes otherwise
  u64 bytes;
  u32 scalar_bytes;
};

// Up to one vector, from any address. What lies beyond `bytes` is zero.
SYMHEAP_DEVICE Vec load_part(const u8* from, u64 bytes) {
  if (bytes >= sizeof(Vec) && u64(from) % sizeof(Vec) == 0) {
    return *reinterpret_cast<const Vec*>(from);
  }
  Vec v = {};
#pragma unroll
  for (u32 i = 0; i < sizeof(Vec); ++i) {
    if (i < bytes) v.word[i / 4] |= u32(from[i]) << i % 4 * 8;
  }
  return v;
}

SYMHEAP_KERNEL(premultiply, Args, 256) {
  const Vec scalar = args.scalar ? load_part(args.scalar, args.scalar_bytes)
                                 : Vec{{u32(args.immediate), u32(args.immediate >> 32)}};
  const auto factor = Lanes<ELEMENT>::of(scalar).lane[0];
  const u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  for (u64 at = first; at * sizeof(Vec) < args.bytes; at += u64(gridDim.x) * blockDim.x) {
    const u64 offset = at * sizeof(Vec);
    auto lanes = Lanes<ELEMENT>::of(load_part(args.input + offset, args.bytes - offset));
#pragma unroll
    for (auto& value : lanes.lane) value = Times::combine(value, factor);
    args.output[at] = lanes.rounded();
  }
}
