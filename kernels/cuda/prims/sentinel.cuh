// Data that shows its own arrival. Where it will land, every word holds `kEmpty`.
//
// That is a NaN in bf16, f16 and f32, and is compared as an integer, so zeros keep their sign and
// subnormals cannot pass for it. A sender changes such a word into another NaN. The receiver polls
// until no word is empty, then empties the vector again, so calls of any size can follow each
// other.
#pragma once

#include "prims/transform.cuh"

namespace symheap {

constexpr u32 kEmpty = 0xffffffff;

// For inputs. A sum never looks empty, since its NaN is canonical.
SYMHEAP_DEVICE Vec never_empty(Vec v) {
#pragma unroll
  for (u32 w = 0; w < 4; ++w) v.word[w] = least(v.word[w], kEmpty - 1);
  return v;
}

// No word is higher than `kEmpty`.
SYMHEAP_DEVICE bool are_whole(const Vec* messages, u32 count) {
  u32 highest = 0;
#pragma unroll
  for (u32 n = 0; n < count; ++n) {
#pragma unroll
    for (const u32 word : messages[n].word) highest = word > highest ? word : highest;
  }
  return highest != kEmpty;
}

}  // namespace symheap
