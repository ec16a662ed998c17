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
  u64 fraction_bits;  // tells the three types apart
};

struct Finding {
  u64 wrong;
  u64 first_wrong;
  u64 trampled;  // guard bytes and input elements that changed
  u64 digest;
};

struct Args {
  const Task* tasks;
  Finding* findings;
  u64 task_count;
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

SYMHEAP_DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// The inputs of all ranks at one index.
template <class F, Data kData>
class Column {
 public:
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

template <class F, Data kData>
SYMHEAP_DEVICE bool is_right(const Task& task, const Column<F, kData>& column, u32 bits) {
  if (task.slack < 0) {
    float sum = column.value(0);
    for (u32 rank = 1; rank < kRanks; ++rank) sum += column.value(rank);
    return bits == F::encode(sum);
  }
  double sum = 0, magnitudes = 0;
  for (u32 rank = 0; rank < kRanks; ++rank) {
    const double term = column.value(rank);
    sum += term;
    magnitudes += term < 0 ? -term : term;
  }
  const double found = F::decode(bits);
  if (sum - sum != 0) return sum != sum ? found != found : found == sum;
  const double bound =
      (sum < 0 ? -sum : sum) * F::kRoundoff + magnitudes * task.slack + F::decode(1);
  return found - sum <= bound && sum - found <= bound;
}

SYMHEAP_DEVICE u64 first_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
SYMHEAP_DEVICE u64 index_stride() { return u64(gridDim.x) * blockDim.x; }

SYMHEAP_DEVICE u8& guard(const Task& task, u64 element_bytes, u64 i) {
  char* const at = i < kGuardBytes ? task.output - kGuardBytes + i
                                   : task.output + task.count * element_bytes + i - kGuardBytes;
  return *reinterpret_cast<u8*>(at);
}

struct Generate {
  template <class F, Data kData>
  static SYMHEAP_DEVICE void run(const Task task, Finding& finding) {
    using Bits = typename F::Bits;
    if (first_index() == 0) finding = {0, ~u64(0), 0, 0};
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      guard(task, sizeof(Bits), i) = kPoison;
    }
    for (u64 i = first_index(); i < task.count; i += index_stride()) {
      reinterpret_cast<Bits*>(task.output)[i] = Bits(kPoison * 0x01010101u);
      reinterpret_cast<Bits*>(task.input)[i] = Bits(Column<F, kData>(task, i).bits(task.rank));
    }
  }
};

struct Verify {
  template <class F, Data kData>
  static SYMHEAP_DEVICE void run(const Task task, Finding& finding) {
    using Bits = typename F::Bits;
    Finding own = {0, ~u64(0), 0, 0};
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      own.trampled += guard(task, sizeof(Bits), i) != kPoison;
    }
    for (u64 i = first_index(); i < task.count; i += index_stride()) {
      const Column<F, kData> column(task, i);
      const u32 bits = reinterpret_cast<const Bits*>(task.output)[i];
      own.digest += mix(i << 32 ^ i >> 32 ^ bits);
      if (!is_right(task, column, bits) && own.wrong++ == 0) own.first_wrong = i;
      if (task.input == task.output) continue;
      own.trampled += reinterpret_cast<const Bits*>(task.input)[i] != column.bits(task.rank);
    }
    if (own.digest != 0) atomicAdd(&finding.digest, own.digest);
    if (own.trampled != 0) atomicAdd(&finding.trampled, own.trampled);
    if (own.wrong == 0) return;
    atomicAdd(&finding.wrong, own.wrong);
    atomicMin(&finding.first_wrong, own.first_wrong);
  }
};

template <class Step, class F>
SYMHEAP_DEVICE void run_in_format(const Task& task, Finding& finding) {
  if (task.data == kRandom) Step::template run<F, kRandom>(task, finding);
  if (task.data == kIntegers) Step::template run<F, kIntegers>(task, finding);
  if (task.data == kSpecial) Step::template run<F, kSpecial>(task, finding);
  if (task.data == kConstant) Step::template run<F, kConstant>(task, finding);
}

template <class Step>
SYMHEAP_DEVICE void run_tasks(const Args& args) {
  for (u64 t = 0; t < args.task_count; ++t) {
    const Task& task = args.tasks[t];
    if (task.fraction_bits == 7) run_in_format<Step, Format<u16, 8, 7>>(task, args.findings[t]);
    if (task.fraction_bits == 10) run_in_format<Step, Format<u16, 5, 10>>(task, args.findings[t]);
    if (task.fraction_bits == 23) run_in_format<Step, Format<u32, 8, 23>>(task, args.findings[t]);
  }
}

// Fills each input, and poisons each output and the guard bytes around it.
SYMHEAP_KERNEL(generate, Args, 512) { run_tasks<Generate>(args); }

SYMHEAP_KERNEL(verify, Args, 512) { run_tasks<Verify>(args); }
