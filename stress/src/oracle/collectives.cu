// Fills the inputs and checks the outputs of any collective, reduction and type. It follows
// data.cuh. The plain sums of sums.cu have faster kernels of their own.

// These three are mirrored by collective.rs, symheap's `Reduction`, and general.rs.
enum Kind : u32 {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kBroadcast,
  kReduce,
  kAllToAll,
  kSendRecv,
  kAllToAllV
};
enum Reduction : u32 { kSum, kProd, kMin, kMax, kAvg };

struct Args {
  Task task;  // its count is that of one slice, and it has no fraction bits for an integer
  Finding* finding;
  const u64* splits;
  u64 inputs, outputs;  // elements
  u32 kind, reduction, root;
  u16 size, is_signed;
};

// One element's bits, in any type.
struct Codec {
  const Args& args;

  SYMHEAP_DEVICE u64 all_ones() const { return ~u64(0) >> (64 - 8 * args.size); }
  SYMHEAP_DEVICE u64 sign() const { return all_ones() / 2 + 1; }

  SYMHEAP_DEVICE u64 load(const char* array, u64 i) const {
    if (args.size == 1) return reinterpret_cast<const u8*>(array)[i];
    if (args.size == 2) return reinterpret_cast<const u16*>(array)[i];
    if (args.size == 4) return reinterpret_cast<const u32*>(array)[i];
    return reinterpret_cast<const u64*>(array)[i];
  }

  SYMHEAP_DEVICE void store(char* array, u64 i, u64 bits) const {
    if (args.size == 1) reinterpret_cast<u8*>(array)[i] = u8(bits);
    if (args.size == 2) reinterpret_cast<u16*>(array)[i] = u16(bits);
    if (args.size == 4) reinterpret_cast<u32*>(array)[i] = u32(bits);
    if (args.size == 8) reinterpret_cast<u64*>(array)[i] = bits;
  }

  SYMHEAP_DEVICE double decode(u64 bits) const {
    double value = __longlong_as_double(bits);
    in_format(args.task, [&](auto format) { value = decltype(format)::decode(u32(bits)); });
    return value;
  }

  SYMHEAP_DEVICE u64 encode(double value) const {
    u64 bits = value != value ? sign() - 1 : __double_as_longlong(value);
    in_format(args.task, [&](auto format) { bits = decltype(format)::encode(float(value)); });
    return bits;
  }

  // As its accumulator holds it. Rounding one operation's double again gives the same float.
  SYMHEAP_DEVICE double held(double value) const { return args.size == 8 ? value : float(value); }
};

struct Case : Codec {
  SYMHEAP_DEVICE bool reduces() const {
    return args.kind == kAllReduce || args.kind == kReduceScatter || args.kind == kReduce;
  }

  // Element `i` of the input of `rank`.
  SYMHEAP_DEVICE u64 input(u32 rank, u64 i) const {
    const u64 hash = mix(mix(args.task.key + args.task.first + i) + rank);
    if (reduces() && args.task.fraction_bits > 0) return encode(term(rank, i, hash));
    if (args.task.data == kConstant) return rank + 1 & all_ones();
    // Runs of all ones, which flag-in-data takes for an empty inbox, and the ends of the range.
    const u64 pattern = mix(~args.task.key + (args.task.first + i) / 8 + (hash % 2) * rank) % 16;
    const u64 extremes[] = {all_ones(), all_ones(), sign(), sign() - 1, 0};
    if (args.task.data == kSpecial && pattern < 5) return extremes[pattern];
    // A product of even numbers soon wraps to 0.
    return (hash >> 1 | (args.reduction == kProd) | hash << 63) & all_ones();
  }

  SYMHEAP_DEVICE double term(u32 rank, u64 i, u64 hash) const {
    using Wide = Format<u32, 8, 23>;
    double value = 0;
    const auto draw = [&](auto format) {
      using F = decltype(format);
      if (args.task.data == kRandom) value = Column<F, kRandom>(args.task, i).value(rank);
      if (args.task.data == kIntegers) value = Column<F, kIntegers>(args.task, i).value(rank);
      if (args.task.data == kSpecial) value = Column<F, kSpecial>(args.task, i).value(rank);
      if (args.task.data == kConstant) value = Column<F, kConstant>(args.task, i).value(rank);
    };
    args.size == 8 ? draw(Wide{}) : in_format(args.task, draw);
    const bool is_ordinary = value != 0 && value - value == 0;
    // Factors near 1, so that no order of them overflows.
    if (is_ordinary && args.reduction == kProd)
      value = (value < 0 ? -1 : 1) * (1 + (double(hash >> 11) * 0x1p-53 - 0.5) / (kRanks / 4 + 1));
    if (args.size != 8 || !is_ordinary || args.task.data == kIntegers) return value;
    // A double's low word is often all ones, which no protocol may take for a flag.
    return __longlong_as_double(__double_as_longlong(value) |
                                (hash % 4 == 0 ? ~0u : u32(hash >> 32)));
  }

  SYMHEAP_DEVICE u64 reduced_integer(u64 i) const {
    // With its sign bit flipped, a signed number compares as an unsigned one.
    const u64 flip = args.is_signed ? sign() : 0;
    u64 total = input(0, i);
    for (u32 rank = 1; rank < kRanks; ++rank) {
      const u64 term = input(rank, i);
      const bool is_less = (term ^ flip) < (total ^ flip);
      total = args.reduction == kProd  ? total * term & all_ones()
              : args.reduction == kMin ? (is_less ? term : total)
              : args.reduction == kMax ? (is_less ? total : term)
                                       : total + term & all_ones();
    }
    if (args.reduction != kAvg) return total;
    return total & flip ? -((-total & all_ones()) / kRanks) & all_ones() : total / kRanks;
  }

  SYMHEAP_DEVICE u64 extreme_float(u64 i) const {
    // Sign and magnitude become one order, in which -0 is below +0.
    const auto place = [&](u64 bits) { return bits & sign() ? ~bits & all_ones() : bits | sign(); };
    u64 best = input(0, i);
    for (u32 rank = 0; rank < kRanks; ++rank) {
      const u64 term = input(rank, i);
      if (decode(term) != decode(term)) return sign() - 1;
      if ((place(term) < place(best)) == (args.reduction == kMin)) best = term;
    }
    return best;
  }

  SYMHEAP_DEVICE bool is_reduced(u64 found, u64 i) const {
    if (args.task.fraction_bits == 0) return found == reduced_integer(i);
    if (args.reduction == kMin || args.reduction == kMax) return found == extreme_float(i);
    const bool is_exact = args.task.slack < 0;
    double total = decode(input(0, i)), magnitudes = magnitude(total);
    for (u32 rank = 1; rank < kRanks; ++rank) {
      const double term = decode(input(rank, i));
      total = args.reduction == kProd ? total * term : total + term;
      total = is_exact ? held(total) : total;
      magnitudes = args.reduction == kProd ? magnitude(total) : magnitudes + magnitude(term);
    }
    const double divisor = args.reduction == kAvg ? kRanks : 1;
    total /= divisor;
    if (is_exact || total - total != 0) return found == encode(held(total));
    const double roundoff = 0.5 / double(u64(1) << args.task.fraction_bits);
    // Each domain's average may be rounded among the subnormals.
    const double bound =
        magnitude(total) * roundoff + magnitudes / divisor * args.task.slack + decode(1) * divisor;
    return magnitude(decode(found) - total) <= bound;
  }

  // Whether `found` belongs at `i` of the output. `before` is what was there.
  SYMHEAP_DEVICE bool is_right_at(u64 i, u64 found, u64 before) const {
    const u64 count = args.task.count;
    const u32 rank = args.task.rank;
    switch (args.kind) {
      case kAllReduce:
        return is_reduced(found, i);
      case kReduceScatter:
        return is_reduced(found, rank * count + i);
      case kReduce:
        return rank == args.root ? is_reduced(found, i) : found == before;
      case kAllGather:
        return found == input(i / count, i % count);
      case kBroadcast:
        return found == input(args.root, i);
      case kAllToAll:
        return found == input(i / count, rank * count + i % count);
      case kSendRecv:
        return found == input((rank + kRanks - 1) % kRanks, i);
      default:
        for (u32 sender = 0; sender < kRanks; i -= args.splits[kRanks + sender++]) {
          if (i < args.splits[kRanks + sender])
            return found == input(sender, args.splits[2 * kRanks + sender] + i);
        }
        return found == before;
    }
  }

  SYMHEAP_DEVICE u64 poison() const { return kPoison * 0x0101010101010101 & all_ones(); }

  SYMHEAP_DEVICE bool is_input(const void* at) const {
    return u64(static_cast<const char*>(at) - args.task.input) < args.inputs * args.size;
  }

  SYMHEAP_DEVICE bool is_output(const void* at) const {
    return u64(static_cast<const char*>(at) - args.task.output) < args.outputs * args.size;
  }

  // In place, a reduce-scatter's output has its input around it instead.
  template <class Visit>
  SYMHEAP_DEVICE void for_each_guard(Visit visit) const {
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      u8& byte = guard(args.task.output, args.outputs * args.size, i);
      if (!is_input(&byte)) visit(byte);
    }
  }
};

// Fills the input, and poisons the rest of the output and the guard bytes around it.
SYMHEAP_KERNEL(generate, Args, 512) {
  const Case own = {{args}};
  const Task& task = args.task;
  if (first_index() == 0) *args.finding = {0, ~u64(0), 0, 0};
  own.for_each_guard([](u8& byte) { byte = kPoison; });
  for (u64 i = first_index(); i < args.outputs; i += index_stride()) {
    if (!own.is_input(task.output + i * args.size)) own.store(task.output, i, own.poison());
  }
  for (u64 i = first_index(); i < args.inputs; i += index_stride())
    own.store(task.input, i, own.input(task.rank, i));
}

SYMHEAP_KERNEL(verify, Args, 512) {
  const Case own = {{args}};
  const Task& task = args.task;
  Finding finding = {0, ~u64(0), 0, 0};
  own.for_each_guard([&](u8 byte) { finding.trampled += byte != kPoison; });
  for (u64 i = first_index(); i < args.outputs; i += index_stride()) {
    const u64 found = own.load(task.output, i);
    const bool was_input = args.kind == kReduce && task.input == task.output;
    // Only there must ranks agree where a bound leaves room to differ.
    if (args.kind == kAllReduce) finding.digest += mix(mix(i) ^ found);
    if (!own.is_right_at(i, found, was_input ? own.input(task.rank, i) : own.poison()) &&
        finding.wrong++ == 0)
      finding.first_wrong = i;
  }
  for (u64 i = first_index(); i < args.inputs; i += index_stride()) {
    if (!own.is_output(task.input + i * args.size))
      finding.trampled += own.load(task.input, i) != own.input(task.rank, i);
  }
  add_finding(*args.finding, finding);
}
