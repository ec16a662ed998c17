// Makes test data and checks results on the device, so that no tensor travels to the host.
//
// It shares no arithmetic with the kernels under test: conversions here are integer operations on
// one element. Each input is a pure function of (key, rank, index), so any rank can work out the
// sum.
#include "arch/arch.cuh"

using namespace symheap;

constexpr u32 kRanks = WORLD_SIZE;  // of all domains together
constexpr u32 kGuardBytes = 32;
constexpr u8 kPoison = 0x7b;  // huge in every type, so no sum of test data equals it

// These three are mirrored by device.rs.
enum Data : u32 { kRandom, kIntegers, kSpecial, kConstant };

struct Task {
  char* input;
  char* output;
  u64 count;
  u64 first;  // the index of the first element, when only a part is generated
  u64 key;
  double slack;  // the error allowed for each unit of the terms' magnitudes; negative if none is
  u32 rank;
  u32 data;
  u32 fraction_bits;  // tells the floats apart
  u16 is_stepwise;
  u16 is_fused;
};

struct Finding {
  u64 wrong;
  u64 first_wrong;
  u64 trampled;  // guard bytes and input elements that changed
  u64 digest;
};

template <class B, u32 kExponentBits, u32 kFractionBits>
struct Format {
  using Bits = B;
  static constexpr u32 kSign = 1u << (kExponentBits + kFractionBits);
  static constexpr u32 kInfinity = kSign - (1u << kFractionBits);
  static constexpr u32 kNan = kSign - 1;
  static constexpr u32 kBias = (1u << (kExponentBits - 1)) - 1;
  static constexpr u32 kDropped = 23 - kFractionBits;
  static constexpr double kRoundoff = 0.5 / (1u << kFractionBits);

  static SYMHEAP_DEVICE float decode(u32 bits) {
    if (kExponentBits == 8) return __uint_as_float(bits << kDropped);
    const u32 magnitude = bits & kNan;
    const float value = magnitude >= kInfinity ? __uint_as_float(0x7f800000 | magnitude << kDropped)
                        : magnitude >> kFractionBits == 0
                            ? float(magnitude) / float(1u << (kBias - 1 + kFractionBits) % 32)
                            : __uint_as_float((magnitude << kDropped) + ((127 - kBias) << 23));
    return bits & kSign ? -value : value;
  }

  // Rounds to nearest, ties to even.
  static SYMHEAP_DEVICE u32 encode(float value) {
    if (value != value) return kNan;
    const u32 bits = __float_as_uint(value), sign = bits >> 31 ? kSign : 0;
    u32 magnitude = bits & 0x7fffffff, dropped = kDropped;
    const int exponent = int(magnitude >> 23) - int(127 - kBias);
    if (kExponentBits == 8 || exponent > 0) {
      magnitude -= (127 - kBias) << 23;
    } else {
      magnitude = (magnitude & 0x7fffff) | 0x800000;
      dropped += 1 - exponent;
      if (dropped > 25) return sign;
    }
    u32 kept = magnitude >> dropped;
    const u32 twice_rest = (magnitude - (kept << dropped)) * 2, unit = 1u << dropped;
    kept += twice_rest > unit || (twice_rest == unit && (kept & 1));
    return sign | (kept < kInfinity ? kept : kInfinity);
  }

  // Patterns that have hung or misled flag-in-data protocols.
  static SYMHEAP_DEVICE u32 special(u32 choice) {
    const u32 sign = choice & 1 ? kSign : 0;
    switch (choice >> 1 & 7) {
      case 0:
        return sign | 1;
      case 1:
        return sign | ((1u << kFractionBits) - 1);
      case 2:
        return sign | kInfinity;
      case 3:
        return sign | kInfinity | 1;
      case 4:
      case 5:
        return sign | kNan;
      default:
        return sign;
    }
  }
};

template <class T>
SYMHEAP_DEVICE T magnitude(T value) {
  return value < 0 ? -value : value;
}

SYMHEAP_DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// The inputs of all ranks at one index.
template <class F, Data kData>
class Column {
 public:
  using Type = F;

  SYMHEAP_DEVICE Column(const Task& task, u64 index)
      : hash_(mix(task.key + task.first + index)),
        // Runs of four neighbours share a pattern, so that whole words and vectors hold it.
        pattern_(kData == kSpecial ? u32(mix(~task.key + (task.first + index) / 4)) : 0) {}

  SYMHEAP_DEVICE u32 bits(u32 rank) const {
    return is_special(rank) ? F::special(pattern_ >> 8) : F::encode(value(rank));
  }

  SYMHEAP_DEVICE float value(u32 rank) const {
    if (kData == kConstant) return F::decode(F::encode(float(rank + 1) / 10));
    if (kData == kIntegers) {
      // Small enough that every partial sum is exact in every type.
      constexpr u32 kLimit = kRanks < 256 ? 256 / kRanks : 0;
      return float(int((draw(rank) >> 8) % (2 * kLimit + 1)) - int(kLimit));
    }
    if (is_special(rank)) return F::decode(F::special(pattern_ >> 8));
    if (kData == kSpecial && pattern_ % 4 == 2) return rank & 1 ? -random(rank - 1) : random(rank);
    return random(rank);
  }

 private:
  SYMHEAP_DEVICE bool is_special(u32 rank) const {
    if (kData != kSpecial) return false;
    return pattern_ % 4 == 0 || (pattern_ % 4 == 1 && (pattern_ >> 16) % kRanks == rank);
  }

  SYMHEAP_DEVICE u32 draw(u32 rank) const {
    const u32 x = (u32(hash_) ^ rank * 0x9e3779b9u) * (u32(hash_ >> 32) | 1);
    return x ^ x >> 15;
  }

  // Either sign, from 2^-11 to 2^5: wide enough that the order of additions shows.
  SYMHEAP_DEVICE float random(u32 rank) const {
    constexpr u32 kKept = 0x87ffffffu >> F::kDropped << F::kDropped;
    return __uint_as_float((draw(rank) & kKept) + (116u << 23));
  }

  u64 hash_;
  u32 pattern_;
};

// Whether `bits` is the rounded sum; or, with a `residual`, that plus the residual, rounded again.
template <class Terms, class F = typename Terms::Type>
SYMHEAP_DEVICE bool is_right(const Task& task, const Terms& column, u32 bits,
                             const float* residual = nullptr) {
  if (task.slack < 0) {
    float sum = column.value(0);
    for (u32 rank = 1; rank < kRanks; ++rank) {
      sum += column.value(rank);
      if (task.is_stepwise) sum = F::decode(F::encode(sum));
    }
    return bits == F::encode(residual ? F::decode(F::encode(sum)) + *residual : sum);
  }
  double sum = 0, magnitudes = 0;
  for (u32 rank = 0; rank < kRanks; ++rank) {
    const double term = column.value(rank);
    sum += term;
    magnitudes += magnitude(term);
  }
  const double found = F::decode(bits);
  if (sum - sum != 0) return sum != sum ? found != found : found == sum;
  double bound = magnitude(sum) * F::kRoundoff + magnitudes * task.slack + F::decode(1);
  if (residual) {
    sum += *residual;
    bound += (magnitude(sum) + bound) * (F::kRoundoff + 0x1p-23) + F::decode(1);
  }
  return magnitude(found - sum) <= bound;
}

SYMHEAP_DEVICE u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
SYMHEAP_DEVICE u64 index_stride() { return u64(gridDim.x) * blockDim.x; }

// Byte `i` of the guards around `bytes` at `start`.
SYMHEAP_DEVICE u8& guard(void* start, u64 bytes, u64 i) {
  return *(static_cast<u8*>(start) + (i < kGuardBytes ? i : bytes + i) - kGuardBytes);
}

SYMHEAP_DEVICE void add_finding(Finding& total, const Finding& own) {
  if (own.digest != 0) atomicAdd(&total.digest, own.digest);
  if (own.trampled != 0) atomicAdd(&total.trampled, own.trampled);
  if (own.wrong == 0) return;
  atomicAdd(&total.wrong, own.wrong);
  atomicMin(&total.first_wrong, own.first_wrong);
}

// Calls `visit` with the task's `Format`.
template <class Visit>
SYMHEAP_DEVICE void in_format(const Task& task, Visit visit) {
  if (task.fraction_bits == 7) visit(Format<u16, 8, 7>{});
  if (task.fraction_bits == 10) visit(Format<u16, 5, 10>{});
  if (task.fraction_bits == 23) visit(Format<u32, 8, 23>{});
}
