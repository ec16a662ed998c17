// Quantisers: what an epilogue does with the rounded, normalised values. docs/fused.md has the
// formulas.
//
//   store(place, y, row_scale)        called by whole warps
//   store_two(places, ys)             if `kStoresTwo`: the same for two pieces, in fewer steps
//   pad()                             the grid writes the padding of the scale layout
//
// Where no vector exists y is garbage, but then it shares no scale with one that does.
#pragma once

#include "epilogue/rows.cuh"

namespace symheap {

template <class T>
SYMHEAP_DEVICE float largest_magnitude(const Vec& y) {
  using Of = Element<T>;
  float last[Sum<T>::kPerWord];
  Of::widen(Of::larger(Of::larger(y.word[0], y.word[1]), Of::larger(y.word[2], y.word[3])), last);
  return larger_magnitude(last[0], last[Sum<T>::kPerWord - 1]);
}

template <u32 kCount>
SYMHEAP_DEVICE u64 narrow_all(E4m3, const float (&values)[kCount]) {
  u64 codes = 0;
#pragma unroll
  for (u32 i = 0; i < kCount; i += 2)
    codes |= u64(narrow_pair(E4m3{}, values[i], values[i + 1])) << 8 * i;
  return codes;
}

// Scale bytes in tiles of `rows` tokens by four scales. With one row they are linear, and not
// padded.
struct ScaleTiles {
  u32 rows, in_row;

  SYMHEAP_DEVICE u32 words() const { return (in_row + 3) / 4; }

  SYMHEAP_DEVICE u64 offset(u32 token, u32 k) const {
    const u32 row = token & (rows - 1), row_bytes = rows == 1 ? in_row : 4 * words();
    const u32 word = row % 32 * (rows == 128 ? 4 : 1) + row / 32;
    return u64(token - row) * row_bytes + (4 * (k / 4 * rows + word) + k % 4);
  }
};

template <class Access>
class Quantizer {
 public:
  static constexpr bool kScalesRows = false, kStoresTwo = false;

  SYMHEAP_DEVICE explicit Quantizer(const EpilogueArgs& args) : args_(args) {}
  SYMHEAP_DEVICE void pad() const {}

 protected:
  using Values = Sum<typename Access::Type>;

  SYMHEAP_DEVICE float given_scale() const {
    return args_.scale_address ? load_scalar<float>(args_.scale_address) : args_.scale;
  }

  // Writes `scaled(y)` in format F.
  template <class F, class Scaled>
  SYMHEAP_DEVICE void store_codes(Place at, const Vec& y, Scaled scaled) const {
    if (!at.exists) return;
    const Values wide = Values::of(y);
    float values[Access::kLanes];
#pragma unroll
    for (u32 i = 0; i < Access::kLanes; ++i) values[i] = scaled(wide.lane[i]);
    const u64 codes = narrow_all(F{}, values);
    const Access access{args_};
    u8* const to = args_.quant_out + access.template first_byte<F::kBits>(at);
    const u32 bytes = access.elements(at) * F::kBits / 8;
    if constexpr (Access::kLanes * F::kBits == 64) Access::store_bytes(to, codes, bytes);
    if constexpr (Access::kLanes * F::kBits == 32) Access::store_bytes(to, u32(codes), bytes);
    if constexpr (Access::kLanes * F::kBits == 16) Access::store_bytes(to, u16(codes), bytes);
  }

  // In padded layouts four scales share a word. This zeroes the end of each row's last one.
  template <class Offset>
  SYMHEAP_DEVICE void pad_words(u32 scales, Offset offset) const {
    across_grid(scales % 4 != 0 ? args_.tokens : 0, [&](u32 token) {
#pragma unroll 1
      for (u32 k = scales; k % 4 != 0; ++k) store_scalar(args_.scale_out + offset(token, k), u8(0));
    });
  }

  SYMHEAP_DEVICE void pad_tiles(ScaleTiles tiles) const {
    if (tiles.rows == 1) return;
    pad_words(tiles.in_row, [&](u32 token, u32 k) { return tiles.offset(token, k); });
    // The last tiles' words, in the order in which they lie.
    const u32 used = args_.tokens & (tiles.rows - 1);
    u8* const last = args_.scale_out + tiles.offset(args_.tokens - used, 0);
    across_grid(used > 0 ? tiles.words() * tiles.rows : 0, [&](u32 n) {
      const u32 row = tiles.rows == 128 ? n % 4 * 32 + n / 4 % 32 : n % 8;
      if (row >= used) Access::store_bytes(last + 4 * n, 0u);
    });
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
  SYMHEAP_DEVICE void store(Place, const Vec&, float) const {}
};

template <class Access>
class StaticFp8 : public Quantizer<Access> {
 public:
  using Quantizer<Access>::Quantizer;

  SYMHEAP_DEVICE void store(Place at, const Vec& y, float) const {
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
    return larger_magnitude(largest / E4m3::kLargest, 0x1p-9f / E4m3::kLargest);
  }

  SYMHEAP_DEVICE void store(Place at, const Vec& y, float scale) const {
    this->template store_codes<E4m3>(at, y, [=](float value) { return value / scale; });
    if (at.column != 0) return;
    Access::store_bytes(this->args_.scale_out + u64(at.token) * 4, Element<F32>::narrow(&scale));
  }
};

// Here `scale_shape` is the size of a group. This bit is set if each scale is a whole f32, instead
// of its exponent byte. From the shift on come the rows of a tile, which are 0 unless it is MXFP8.
constexpr u32 kF32GroupScales = 1u << 16, kGroupTileShift = 20;

// Without tiles, the scales lie in columns of 4-byte words, with a row for each token.
template <class Access>
struct GroupFp8 : Quantizer<Access> {
  using Quantizer<Access>::Quantizer;

  SYMHEAP_DEVICE void store(Place at, const Vec& y, float) const {
    const u32 lanes = group_size() / Access::kLanes;
    const float largest =
        across_lanes(largest_magnitude<typename Access::Type>(y), lanes, LargerMagnitude{});
    const float scale = larger_magnitude(largest / E4m3::kLargest, 1e-10f);
    const u32 exponent = least((__float_as_uint(scale) + 0x7fffff) >> 23, 255u);
    // Multiplying by a power of two is dividing, exactly.
    const float factor = exponent == 255 ? 1.0f / scale : __uint_as_float((254 - exponent) << 23);
    this->template store_codes<E4m3>(at, y, [=](float value) { return value * factor; });
    if (!at.exists || (at.column & (lanes - 1)) != 0) return;
    const u32 group = at.column / lanes;
    if (tiles().rows != 0)
      return store_scalar(this->args_.scale_out + tiles().offset(at.token, group), u8(exponent));
    u8* const word = this->args_.scale_out + offset(at.token, column_of(group));
    if (is_packed()) return store_scalar(word + group % 4, u8(exponent));
    Access::store_bytes(word, exponent == 255 ? __float_as_uint(scale) : exponent << 23);
  }

  // Every column of words but the last is padded to four rows.
  SYMHEAP_DEVICE void pad() const {
    if (tiles().rows != 0) return this->pad_tiles(tiles());
    if (is_packed()) {
      this->pad_words(groups(),
                      [&](u32 token, u32 group) { return offset(token, group / 4) + group % 4; });
    }
    const u32 tokens = this->args_.tokens, missing = -tokens % 4;
    this->across_grid(column_of(groups() - 1) * missing, [&](u32 n) {
      Access::store_bytes(this->args_.scale_out + offset(tokens + n % missing, n / missing), 0u);
    });
  }

 private:
  SYMHEAP_DEVICE ScaleTiles tiles() const {
    return {this->args_.scale_shape >> kGroupTileShift, this->args_.hidden / 32};
  }
  SYMHEAP_DEVICE bool is_packed() const { return this->args_.scale_shape < kF32GroupScales; }
  SYMHEAP_DEVICE u32 group_size() const { return this->args_.scale_shape % kF32GroupScales; }
  SYMHEAP_DEVICE u32 groups() const { return this->args_.hidden / group_size(); }
  SYMHEAP_DEVICE u32 column_of(u32 group) const { return is_packed() ? group / 4 : group; }

  SYMHEAP_DEVICE u64 offset(u32 token, u32 column) const {
    return 4 * (u64(column) * ((this->args_.tokens + 3) / 4 * 4) + token);
  }
};

// Here `scale_shape` is the rows of a tile.
template <class Access>
class Nvfp4 : public Quantizer<Access> {
 public:
  using Quantizer<Access>::Quantizer;
  static constexpr bool kStoresTwo = true;

  SYMHEAP_DEVICE void store(Place at, const Vec& y, float) const {
    const float largest =
        across_lanes(largest_magnitude<typename Access::Type>(y), kBlockLanes, LargerMagnitude{});
    const float factor = store_scale(at, largest, at.column % kBlockLanes == 0);
    this->template store_codes<E2m1>(at, y, [=](float value) { return value * factor; });
  }

  // Even lanes work out the first piece's scales, and odd lanes the second's.
  SYMHEAP_DEVICE void store_two(const Place (&at)[2], const Vec (&y)[2]) const {
    const bool is_odd = at[0].column % 2 != 0;
    const float own[] = {largest_magnitude<typename Access::Type>(y[0]),
                         largest_magnitude<typename Access::Type>(y[1])};
    const float largest = each_across_lanes<2, kBlockLanes>(own, LargerMagnitude{});
    const float factor =
        store_scale(is_odd ? at[1] : at[0], largest, at[0].column % kBlockLanes < 2);
    const float other = __shfl_xor_sync(~0u, factor, 1);
    this->template store_codes<E2m1>(
        at[0], y[0], [=](float value) { return value * (is_odd ? other : factor); });
    this->template store_codes<E2m1>(
        at[1], y[1], [=](float value) { return value * (is_odd ? factor : other); });
  }

  SYMHEAP_DEVICE void pad() const { this->pad_tiles(tiles()); }

 private:
  static constexpr u32 kBlockLanes = 16 / Access::kLanes;

  // Returns what the block's values are multiplied by.
  SYMHEAP_DEVICE float store_scale(Place at, float largest, bool is_writer) const {
    const u32 code = narrow_pair(E4m3{}, global_scale_ * (largest * (1.0f / 6)), 0);
    if (at.exists && is_writer) {
      store_scalar(this->args_.scale_out + tiles().offset(at.token, at.column / kBlockLanes),
                   u8(code));
    }
    const float scale = widen_e4m3(code);
    return scale == 0 ? 0 : global_scale_ / scale;
  }

  SYMHEAP_DEVICE ScaleTiles tiles() const {
    return {this->args_.scale_shape, this->args_.hidden / 16};
  }

  const float global_scale_ = this->given_scale();
};

}  // namespace symheap
