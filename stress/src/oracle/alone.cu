// Adds with the collectives' own arithmetic, on one GPU, and compares with what the host has added.
#include "prims/element.cuh"

using namespace symheap;

// Mirrored by alone.rs. For each type, `table` has five runs of `vectors`: three terms, the sums of
// the first two, and the sums of all three.
struct Args {
  const Vec* table;
  u64* wrong;
  u64 vectors;
};

SYMHEAP_DEVICE u32 differs(const Vec& found, const Vec& expected) {
  u32 bits = 0;
  for (u32 w = 0; w < 4; ++w) bits |= found.word[w] ^ expected.word[w];
  return bits != 0;
}

// Every block does all of them, so that no SM is left out.
template <class T>
SYMHEAP_DEVICE void add_all(const Args& args, u32 type) {
  u64 wrong = 0;
  for (u64 i = threadIdx.x; i < args.vectors; i += blockDim.x) {
    const auto run = [&](u32 n) {
      return load_vec(args.table + (5 * type + n) * args.vectors + i);
    };
    Sum<T> sum = Sum<T>::of(run(0));
    sum.add(run(1));
    sum.add(run(2));
    wrong += differs(add_rounded<T>(run(0), run(1)), run(3)) + differs(sum.rounded(), run(4));
  }
  if (wrong > 0) atomicAdd(args.wrong, wrong);
}

SYMHEAP_KERNEL(add_alone, Args, 512) {
  add_all<Bf16>(args, 0);
  add_all<F16>(args, 1);
  add_all<F32>(args, 2);
}
