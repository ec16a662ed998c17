// Fills the operands of an epilogue and checks what it wrote. It follows experts.cuh.
//
// Each output is checked against the one before it: the residual against the inputs, the norm
// against that in f64, and the quantised bytes exactly against the norm. With a sharded
// residual a rank can do that only for its own rows, and the digests compare its copies of the
// others.

// These two are mirrored by fused.rs.
enum Quant : u32 { kNone, kFp8, kDynamicFp8, kGroupFp8, kFp4 };

struct Row {
  double squares, largest;
};

struct Args {
  Task sum;
  Finding* finding;
  char *residual, *gamma, *norm_out;
  u8 *quant_out, *scale_out;
  float* scale_address;
  Row* rows;
  char *expert_out, *shared_out;
  int* row_of;
  float* expert_weight;
  u64 quant_bytes, scale_bytes;
  float scale, eps, weight_bias;
  u32 quant, hidden, block, tile_rows;
  u32 is_generated;  // otherwise the inputs are a user's, and the host checks the residual
  u32 top_k;         // 0 without a MoE finalize
  u32 expert_rows, has_shared, has_residual, writes_norm;
  u32 is_sharded, first_own_token, end_own_token;
};

// A finding's index names the output in its top bits.
enum Output : u64 { kResidualOut, kNormOut, kQuantOut, kScaleOut };

// A small float, by search among its values.
template <u32 kFractionBits, u32 kBias, u32 kLargest, u32 kSign>
struct Small {
  static SYMHEAP_DEVICE float decode(u32 code) {
    const u32 exponent = (code & ~kSign) >> kFractionBits, unit = 1 << kFractionBits;
    const u32 steps = exponent == 0 ? code % unit : (unit + code % unit) << (exponent - 1);
    const float value = (code & ~kSign) > kLargest ? __uint_as_float(0x7fffffff)
                                                   : float(steps) / (unit << (kBias - 1));
    return code & kSign ? -value : value;
  }

  static SYMHEAP_DEVICE u32 encode(float value) {
    if (value != value) return kSign - 1;
    u32 code = 0;
    for (u32 bit = kSign / 2; bit > 0; bit /= 2) {
      if (code + bit <= kLargest && decode(code + bit) <= magnitude(value)) code += bit;
    }
    const float middle = (decode(code) + decode(code + 1)) / 2;
    code += code < kLargest &&
            (magnitude(value) > middle || (magnitude(value) == middle && code % 2 == 1));
    return __float_as_uint(value) >> 31 ? code + kSign : code;
  }
};
using Fp8 = Small<3, 7, 126, 128>;
using Fp4 = Small<1, 1, 7, 8>;

template <class F>
struct Operands {
  using Bits = typename F::Bits;
  static constexpr Bits kPoisonBits = Bits(kPoison * 0x01010101u);
  const Args& args;

  SYMHEAP_DEVICE u64 tokens() const { return args.sum.count / args.hidden; }
  static SYMHEAP_DEVICE Bits& at(char* array, u64 i) { return reinterpret_cast<Bits*>(array)[i]; }
  SYMHEAP_DEVICE float y(u64 i) const { return F::decode(at(args.norm_out, i)); }

  SYMHEAP_DEVICE float random(u64 salt, u64 i) const {
    Task task = args.sum;
    task.key ^= salt << 56;
    return Column<F, kRandom>(task, i).value(0);
  }
  SYMHEAP_DEVICE bool owns(u64 token) const {
    return args.first_own_token <= token && token < args.end_own_token;
  }
  // Other ranks' rows hold poison.
  SYMHEAP_DEVICE float residual(u64 i) const {
    if (!owns(i / args.hidden)) return F::decode(kPoisonBits);
    return args.has_residual ? random(1, i) : -0.0f;
  }
  SYMHEAP_DEVICE ExpertData<F> experts() const {
    return {args.sum, {args.hidden, args.top_k, args.expert_rows, args.has_shared}};
  }
  // Some blocks of the norm are zero.
  SYMHEAP_DEVICE float gamma(u64 j) const {
    return j / 128 % 5 == 3 ? -args.weight_bias : random(2, j - args.sum.first);
  }

  SYMHEAP_DEVICE float largest(u64 first, u64 count) const {
    float most = 0;
    for (u64 i = first; i < first + count && most == most; ++i) {
      if (!(magnitude(y(i)) <= most)) most = magnitude(y(i));
    }
    return most;
  }

  template <class Visit>
  SYMHEAP_DEVICE void for_each_guard(Visit visit) const {
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      visit(guard(args.sum.output, args.sum.count * sizeof(Bits), i));
      visit(guard(args.norm_out, args.sum.count * sizeof(Bits), i));
      visit(guard(args.quant_out, args.quant_bytes, i));
      visit(guard(args.scale_out, args.scale_bytes, i));
    }
  }
};

template <class F>
struct Generate : Operands<F> {
  SYMHEAP_DEVICE void run() const {
    const Args& args = this->args;
    if (first_index() == 0) *args.scale_address = args.scale, *args.finding = {0, ~u64(0), 0, 0};
    this->for_each_guard([](u8& byte) { byte = kPoison; });
    for (u64 i = first_index(); i < args.quant_bytes; i += index_stride())
      args.quant_out[i] = kPoison;
    for (u64 i = first_index(); i < args.scale_bytes; i += index_stride())
      args.scale_out[i] = kPoison;
    if (!args.is_generated) return;
    for (u64 i = first_index(); i < args.sum.count; i += index_stride()) {
      if (args.norm_out != args.sum.input) this->at(args.norm_out, i) = this->kPoisonBits;
      this->at(args.residual, i) = F::encode(this->residual(i));
    }
    for (u64 j = first_index(); j < args.hidden; j += index_stride())
      this->at(args.gamma, j) = F::encode(this->gamma(j));
    if (args.top_k > 0) fill_experts(this->experts(), args.sum.rank);
  }

  SYMHEAP_DEVICE void fill_experts(const ExpertData<F>& data, u32 rank) const {
    const Args& args = this->args;
    for (u64 i = first_index(); i < u64(args.expert_rows) * args.hidden; i += index_stride())
      this->at(args.expert_out, i) = F::encode(data.expert_out(rank, i));
    for (u64 i = first_index(); args.has_shared && i < args.sum.count; i += index_stride())
      this->at(args.shared_out, i) = F::encode(data.shared_out(rank, i));
    for (u64 n = first_index(); n < this->tokens() * args.top_k; n += index_stride())
      args.row_of[n] = data.row_of(rank, n), args.expert_weight[n] = data.weight(rank, n);
  }
};

// Adding these changes nothing, so an epilogue on them gives the norm that a pattern did not write.
template <class F>
struct NegativeZeros : Operands<F> {
  SYMHEAP_DEVICE void run() const {
    for (u64 i = first_index(); i < this->args.sum.count; i += index_stride())
      this->at(this->args.norm_out, i) = F::kSign;
  }
};

template <class F>
struct MeasureRows : Operands<F> {
  SYMHEAP_DEVICE void run() const {
    const Args& args = this->args;
    for (u64 t = first_index(); t < this->tokens(); t += index_stride()) {
      double squares = 0;
      for (u64 j = 0; j < args.hidden; ++j) {
        const double z = F::decode(this->at(args.sum.output, t * args.hidden + j));
        squares += z * z;
      }
      args.rows[t] = {squares,
                      args.quant == kDynamicFp8 ? this->largest(t * args.hidden, args.hidden) : 0};
    }
  }
};

template <class F>
struct Verify : Operands<F> {
  Finding own = {0, ~u64(0), 0, 0};

  SYMHEAP_DEVICE void run() {
    const Args& args = this->args;
    this->for_each_guard([&](u8 byte) { own.trampled += byte != kPoison; });
    for (u64 i = first_index(); i < args.sum.count; i += index_stride()) {
      const u32 z = this->at(args.sum.output, i), y = this->at(args.norm_out, i);
      own.digest += mix(mix(i) ^ u64(args.is_sharded ? 0 : z) << 32 ^ (args.writes_norm ? y : 0));
      if (args.is_generated) check_residual(i, z);
      if (this->owns(i / args.hidden)) expect(is_norm(i, z, y), kNormOut, i);
    }
    if (args.is_sharded) {
      add_to_digest(args.quant_out, args.quant_bytes);
      add_to_digest(args.scale_out, args.scale_bytes);
    }
    const u32 in_row = args.hidden / args.block, padded = (in_row + 3) / 4 * 4;
    const u64 rows = (this->tokens() + args.tile_rows - 1) / args.tile_rows * args.tile_rows;
    for (u64 n = first_index(); args.quant != kNone && n < rows * padded; n += index_stride()) {
      const u64 t = n / padded, k = n % padded;
      if (t < this->tokens() && k < in_row) {
        if (args.writes_norm || this->owns(t)) check_block(t, k);
      } else if (args.tile_rows > 1 && scale_offset(t, k) < args.scale_bytes) {
        expect_scale(scale_offset(t, k), 0);
      }
    }
    add_finding(*args.finding, own);
  }

  SYMHEAP_DEVICE void add_to_digest(const u8* bytes, u64 count) {
    for (u64 i = first_index(); i < count; i += index_stride())
      own.digest += mix(mix(count + i) ^ bytes[i]);
  }

  SYMHEAP_DEVICE void expect(bool holds, Output output, u64 index) {
    const u64 place = output << 60 | index;
    own.wrong += !holds;
    if (!holds && place < own.first_wrong) own.first_wrong = place;
  }

  SYMHEAP_DEVICE void expect_scale(u64 offset, u32 byte) {
    expect(this->args.scale_out[offset] == byte, kScaleOut, offset);
  }

  SYMHEAP_DEVICE void check_residual(u64 i, u32 z) {
    const Args& args = this->args;
    const auto is_kept = [&](char* array) {
      return array != args.sum.output && array != args.norm_out;
    };
    const float residual = this->residual(i);
    const auto check = [&](const auto& column) {
      if (this->owns(i / args.hidden)) {
        expect(is_right(args.sum, column, z, &residual), kResidualOut, i);
      } else {
        const bool is_in_place = args.sum.output == args.sum.input;
        const u32 before = is_in_place ? column.bits(args.sum.rank) : this->kPoisonBits;
        // The oracle's own epilogue may have made a NaN canonical.
        expect(F::encode(F::decode(z)) == F::encode(F::decode(before)), kResidualOut, i);
      }
      own.trampled +=
          is_kept(args.sum.input) && this->at(args.sum.input, i) != column.bits(args.sum.rank);
    };
    own.trampled += is_kept(args.residual) && F::decode(this->at(args.residual, i)) != residual;
    if (args.top_k > 0) return check(FinalizedColumn<F>{this->experts(), i});
    if (args.sum.data == kRandom) check(Column<F, kRandom>(args.sum, i));
    if (args.sum.data == kIntegers) check(Column<F, kIntegers>(args.sum, i));
    if (args.sum.data == kSpecial) check(Column<F, kSpecial>(args.sum, i));
    if (args.sum.data == kConstant) check(Column<F, kConstant>(args.sum, i));
  }

  // Within one unit in the last place; in f32, which has no bits to spare for the statistic, 32.
  SYMHEAP_DEVICE bool is_norm(u64 i, u32 z, u32 y) const {
    const Args& args = this->args;
    const double squares = args.rows[i / args.hidden].squares,
                 mean = squares / args.hidden + args.eps;
    // The formula is in f32, which promises nothing where its statistic overflows or underflows.
    if ((squares > 1e38 && squares < 1e300) || (mean > 0 && mean < 1e-30)) return true;
    const double weight =
        double(args.weight_bias) + F::decode(this->at(args.gamma, i % args.hidden));
    const u32 nearest = F::encode(float(F::decode(z) * (1 / __dsqrt_rn(mean)) * weight));
    if (nearest == F::kNan || y == F::kNan) return y == nearest;
    const auto position = [](u32 bits) {
      return bits & F::kSign ? -(long long)(bits & F::kNan) : bits;
    };
    return magnitude(position(y) - position(nearest)) <= (F::kDropped == 0 ? 32 : 1);
  }

  SYMHEAP_DEVICE u64 scale_offset(u64 t, u64 k) const {
    const u64 in_row = this->args.hidden / this->args.block, tiles = (in_row + 3) / 4;
    switch (this->args.tile_rows) {
      case 128:
        return t / 128 * tiles * 512 + k / 4 * 512 + t % 32 * 16 + t % 128 / 32 * 4 + k % 4;
      case 8:
        return t / 8 * tiles * 32 + k / 4 * 32 + t % 8 * 4 + k % 4;
      case 4:  // FP8 groups
        return 4 * (k / 4 * ((this->tokens() + 3) / 4 * 4) + t) + k % 4;
      default:
        return t * in_row + k;
    }
  }

  SYMHEAP_DEVICE void check_block(u64 t, u64 k) {
    const Args& args = this->args;
    const u64 first = t * args.hidden + k * args.block, end = first + args.block;
    if (args.quant == kFp4) {
      const u32 code = Fp8::encode(args.scale * (this->largest(first, 16) * float(1.0 / 6)));
      const float factor = Fp8::decode(code) == 0 ? 0 : args.scale / Fp8::decode(code);
      expect_scale(scale_offset(t, k), code);
      for (u64 i = first; i < end; ++i) {
        expect((args.quant_out[i / 2] >> i % 2 * 4 & 15) == Fp4::encode(this->y(i) * factor),
               kQuantOut, i / 2);
      }
      return;
    }
    const float divisor = args.quant == kGroupFp8     ? group_scale(t, k)
                          : args.quant == kDynamicFp8 ? row_scale(t, k)
                                                      : 0;
    for (u64 i = first; i < end; ++i) {
      const float scaled =
          args.quant == kFp8 ? this->y(i) * (1 / args.scale) : this->y(i) / divisor;
      expect(args.quant_out[i] == Fp8::encode(scaled), kQuantOut, i);
    }
  }

  // These two also check the scale that was stored.
  SYMHEAP_DEVICE float row_scale(u64 t, u64 k) {
    const float wanted = float(this->args.rows[t].largest) / 448, least = 1.0f / 512 / 448;
    const float scale = wanted < least ? least : wanted;
    for (u32 byte = 0; k == 0 && byte < 4; ++byte) {
      expect_scale(4 * t + byte, Format<u32, 8, 23>::encode(scale) >> 8 * byte & 255);
    }
    return scale;
  }

  SYMHEAP_DEVICE float group_scale(u64 t, u64 k) {
    const Args& args = this->args;
    const float wanted = this->largest(t * args.hidden + k * args.block, args.block) / 448;
    u32 exponent = 94;  // the first power of two above 1e-10
    while (exponent < 255 && !(__uint_as_float(exponent << 23) >= wanted)) ++exponent;
    expect_scale(scale_offset(t, k), exponent);
    return wanted != wanted ? wanted : __uint_as_float(exponent << 23);
  }
};

// The kernels' conversions against the search above, on every value of a 16-bit type, in each half
// of a pair.
template <class F>
SYMHEAP_DEVICE void check_conversions_of(Finding& finding) {
  const auto as_product = [](float value) { return value != value ? fabsf(value) : value; };
  Finding own = {0, ~u64(0), 0, 0};
  for (u64 bits = first_index(); bits < 1 << 16; bits += index_stride()) {
    const float low = F::decode(bits), high = F::decode(bits ^ 0x5555);
    const bool agree =
        narrow_pair(E4m3{}, low, high) == (Fp8::encode(low) | Fp8::encode(high) << 8) &&
        narrow_all(E2m1{}, {as_product(low), as_product(high)}) ==
            (Fp4::encode(low) | Fp4::encode(high) << 4);
    if (!agree && own.wrong++ == 0) own.first_wrong = bits;
    ++own.digest;
  }
  add_finding(finding, own);
}

SYMHEAP_KERNEL(check_conversions, Args, 512) {
  check_conversions_of<Format<u16, 8, 7>>(*args.finding);
  check_conversions_of<Format<u16, 5, 10>>(*args.finding);
}

template <template <class> class Step>
SYMHEAP_DEVICE void run_step(const Args& args) {
  in_format(args.sum, [&](auto format) { Step<decltype(format)>{{args}}.run(); });
}

SYMHEAP_KERNEL(generate, Args, 512) { run_step<Generate>(args); }
SYMHEAP_KERNEL(negative_zeros, Args, 512) { run_step<NegativeZeros>(args); }
SYMHEAP_KERNEL(measure_rows, Args, 512) { run_step<MeasureRows>(args); }
SYMHEAP_KERNEL(verify, Args, 512) { run_step<Verify>(args); }
