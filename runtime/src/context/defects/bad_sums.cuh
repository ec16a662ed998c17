// A planted defect, which edits.rs puts into prims/element.cuh.

namespace symheap {

// One thread flips the top exponent bit of a 16-bit float, which no error bound hides in any type.
// It never makes a word of ones: that is the sentinel of flag-in-data, and would be a hang.
SYMHEAP_DEVICE Vec with_flaw(Vec sums) {
  const u32 flipped = sums.word[0] ^ 1u << 14;
  if (threadIdx.x == 0 && flipped != ~0u) sums.word[0] = flipped;
  return sums;
}

}  // namespace symheap
