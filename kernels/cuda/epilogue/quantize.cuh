// Quantisers: what an epilogue does with the rounded, normalised values. docs/fused.md has the
// formulas.
//
//   store(place, y, row_scale)   called by whole warps; y is zero where no vector exists
//   pad()                        the grid writes the padding of the scale layout
#pragma once

#include "epilogue/rows.cuh"

namespace symheap {

template <class T>
SYMHEAP_DEVICE float largest_magnitude(const Sum<T>& y) {
  float largest = 0;
#pragma unroll
  for (u32 i = 0; i < Sum<T>::kLanes; ++i) largest = LargerMagnitude{}(largest, y.lane[i]);
  return largest;
}

template <class Access>
class Quantizer {
 public:
  static constexpr bool kScalesRows = false;

  SYMHEAP_DEVICE explicit Quantizer(const EpilogueArgs& args) : args_(args) {}
  SYMHEAP_DEVICE void pad() const {}

 protected:
  using Values = Sum<typename Access::Type>;

  SYMHEAP_DEVICE float given_scale() const {
    return args_.scale_address ? load_scalar<float>(args_.scale_address) : args_.scale;
  }

  // Writes `scaled(y)` in format F.
  template <class F, class Scaled>
  SYMHEAP_DEVICE void store_codes(Place at, const Values& y, Scaled scaled) const {
    if (!at.exists) return;
    u64 codes = 0;
#pragma unroll
    for (u32 i = 0; i < Access::kLanes; i += 2) {
      codes |= u64(narrow_pair(F{}, scaled(y.lane[i]), scaled(y.lane[i + 1]))) << i * F::kBits;
    }
    const Access access{args_};
    u8* const to = args_.quant_out + access.first_element(at) * F::kBits / 8;
    const u32 bytes = access.elements(at) * F::kBits / 8;
    if constexpr (Access::kLanes * F::kBits == 64) Access::store_bytes(to, codes, bytes);
    if constexpr (Access::kLanes * F::kBits == 32) Access::store_bytes(to, u32(codes), bytes);
    if constexpr (Access::kLanes * F::kBits == 16) Access::store_bytes(to, u16(codes), bytes);
  }

  // Scale number `index` of a row that has `count`. In padded layouts four share a word.
  SYMHEAP_DEVICE void store_scale(u64 offset, u32 code, u32 index, u32 count,
                                  bool is_padded) const {
    store_scalar(args_.scale_out + offset, u8(code));
    if (!is_padded || index + 1 < count) return;
    for (u32 k = 1; (index + k) % 4 != 0; ++k) store_scalar(args_.scale_out + offset + k, u8(0));
  }

  template <class Visit>
  static SYMHEAP_DEVICE void across_grid(u32 count, Visit visit) {
#pragma unroll 1
    for (u32 n = blockIdx.x * blockDim.x + threadIdx.x; n < count; n += gridDim.x * blockDim.x)
      visit(n);
  }

  const EpilogueArgs& args_;
};

template <class Access>
struct Unquantized : Quantizer<Access> {
  using Quantizer<Access>::Quantizer;
  SYMHEAP_DEVICE void store(Place, const typename Unquantized::Values&, float) const {}
};

template <class Access>
class StaticFp8 : public Quantizer<Access> {
 public:
  using Quantizer<Access>::Quantizer;

  SYMHEAP_DEVICE void store(Place at, const typename StaticFp8::Values& y, float) const {
    this->template store_codes<E4m3>(at, y, [&](float value) { return value * reciprocal_; });
  }

 private:
  const float reciprocal_ = 1.0f / this->given_scale();
};

template <class Access>
struct DynamicFp8 : Quantizer<Access> {
  using Quantizer<Access>::Quantizer;
  static constexpr bool kScalesRows = true;

  static SYMHEAP_DEVICE float row_scale(float largest) {
    return LargerMagnitude{}(largest / E4m3::kLargest, 0x1p-9f / E4m3::kLargest);
  }

  SYMHEAP_DEVICE void store(Place at, const typename DynamicFp8::Values& y, float scale) const {
    this->template store_codes<E4m3>(at, y, [=](float value) { return value / scale; });
    if (at.column != 0) return;
    Access::store_bytes(this->args_.scale_out + u64(at.token) * 4, Element<F32>::narrow(&scale));
  }
};

template <class Access>
struct GroupFp8 : Quantizer<Access> {
  using Quantizer<Access>::Quantizer;

  SYMHEAP_DEVICE void store(Place at, const typename GroupFp8::Values& y, float) const {
    const u32 lanes = this->args_.scale_shape / Access::kLanes;
    const float largest = across_lanes(largest_magnitude(y), lanes, LargerMagnitude{});
    const float scale = LargerMagnitude{}(largest / E4m3::kLargest, 1e-10f);
    const u32 exponent = least((__float_as_uint(scale) + 0x7fffff) >> 23, 255u);
    // Multiplying by a power of two is dividing, exactly.
    const float factor = exponent == 255 ? 1.0f / scale : __uint_as_float((254 - exponent) << 23);
    this->template store_codes<E4m3>(at, y, [=](float value) { return value * factor; });
    if (!at.exists || (at.column & (lanes - 1)) != 0) return;
    const u32 group = at.column / lanes;
    this->store_scale(word(group / 4, at.token) + group % 4, exponent, group, groups(), true);
  }

  // Every column of words but the last is padded to four rows.
  SYMHEAP_DEVICE void pad() const {
    const u32 tokens = this->args_.tokens, missing = -tokens % 4;
    this->across_grid((groups() - 1) / 4 * missing, [&](u32 n) {
      Access::store_bytes(this->args_.scale_out + word(n / missing, tokens + n % missing), 0u);
    });
  }

 private:
  SYMHEAP_DEVICE u32 groups() const { return this->args_.hidden / this->args_.scale_shape; }

  SYMHEAP_DEVICE u64 word(u32 column, u32 token) const {
    return 4 * (u64(column) * ((this->args_.tokens + 3) / 4 * 4) + token);
  }
};

template <class Access>
class Nvfp4 : public Quantizer<Access> {
 public:
  using Quantizer<Access>::Quantizer;

  SYMHEAP_DEVICE void store(Place at, const typename Nvfp4::Values& y, float) const {
    const float largest = across_lanes(largest_magnitude(y), kBlockLanes, LargerMagnitude{});
    const u32 code = narrow_pair(E4m3{}, global_scale_ * (largest * (1.0f / 6)), 0);
    const float scale = code & 0x80 ? -widen_e4m3(code & 0x7f) : widen_e4m3(code);
    const float factor = scale == 0 ? 0 : global_scale_ / scale;
    this->template store_codes<E2m1>(at, y, [=](float value) { return value * factor; });
    if (!at.exists || at.column % kBlockLanes != 0) return;
    const u32 block = at.column / kBlockLanes;
    this->store_scale(offset(at.token, block), code, block, blocks(), tile_rows() > 1);
  }

  // The last tiles' words, in the order in which they lie.
  SYMHEAP_DEVICE void pad() const {
    const u32 used = this->args_.tokens & (tile_rows() - 1), first = this->args_.tokens - used;
    this->across_grid(used > 0 ? words() * tile_rows() : 0, [&](u32 n) {
      const u32 row = tile_rows() == 128 ? n % 4 * 32 + n / 4 % 32 : n % 8;
      if (row >= used) Access::store_bytes(this->args_.scale_out + offset(first, 0) + 4 * n, 0u);
    });
  }

 private:
  static constexpr u32 kBlockLanes = 16 / Access::kLanes;

  SYMHEAP_DEVICE u32 tile_rows() const { return this->args_.scale_shape; }
  SYMHEAP_DEVICE u32 blocks() const { return this->args_.hidden / 16; }
  SYMHEAP_DEVICE u32 words() const { return (blocks() + 3) / 4; }

  SYMHEAP_DEVICE u64 offset(u32 token, u32 block) const {
    if (tile_rows() == 1) return u64(token) * blocks() + block;
    const u32 row = token & (tile_rows() - 1);
    const u32 word = tile_rows() == 128 ? row % 32 * 4 + row / 32 : row;
    return 4 * (u64(token - row) * words() + block / 4 * tile_rows() + word) + block % 4;
  }

  const float global_scale_ = this->given_scale();
};

}  // namespace symheap
