// Fills and checks the tensors of all-gather and reduce-scatter. It follows data.cuh.

// Mirrored by slices.rs. The task's input is the memory, and its count that of one slice.
struct Args {
  Task task;
  Finding* finding;
};

// Eight bytes of a rank's slice. Some are patterns that a protocol could take for a flag.
SYMHEAP_DEVICE u64 word_of(const Task& task, u64 rank, u64 index) {
  const u64 word = mix(task.key + (rank << 44) + index / 4), own = word * (2 * (index % 4) + 1);
  return word % 16 == 0 ? ~u64(0) : word % 16 == 1 ? 0 : word % 16 == 2 ? 0x8000800080008000 : own;
}

// Calls `visit(memory, expected, index)` on words where they are aligned, and on the other bytes.
template <class Visit>
SYMHEAP_DEVICE void walk_slice(const Task& task, char* slice, u32 rank, Visit visit) {
  const u64 words = reinterpret_cast<u64>(slice) % 8 == 0 ? task.count / 8 : 0;
  for (u64 w = first_index(); w < words; w += index_stride()) {
    visit(reinterpret_cast<u64*>(slice)[w], word_of(task, rank, w), 8 * w);
  }
  for (u64 i = 8 * words + first_index(); i < task.count; i += index_stride()) {
    visit(reinterpret_cast<u8*>(slice)[i], u8(word_of(task, rank, i / 8) >> i % 8 * 8), i);
  }
}

SYMHEAP_KERNEL(fill_bytes, Args, 512) {
  walk_slice(args.task, args.task.input, args.task.rank,
             [](auto& memory, auto value, u64) { memory = value; });
}

SYMHEAP_KERNEL(check_gathered, Args, 512) {
  const Task& task = args.task;
  Finding own = {0, ~u64(0), 0, 0};
  for (u32 rank = 0; rank < kRanks; ++rank) {
    walk_slice(task, task.input + rank * task.count, rank, [&](auto found, auto expected, u64 i) {
      if (found != expected && own.wrong++ == 0) own.first_wrong = rank * task.count + i;
    });
  }
  add_finding(*args.finding, own);
}

// Calls `visit(element, column, index)` on `count` elements.
template <class Visit>
SYMHEAP_DEVICE void walk_terms(const Task& task, u64 count, Visit visit) {
  in_format(task, [&](auto format) {
    using F = decltype(format);
    for (u64 i = first_index(); i < count; i += index_stride()) {
      auto& element = reinterpret_cast<typename F::Bits*>(task.input)[i];
      if (task.data == kSpecial) {
        visit(element, Column<F, kSpecial>(task, i), i);
      } else {
        visit(element, Column<F, kRandom>(task, i), i);
      }
    }
  });
}

SYMHEAP_KERNEL(fill_terms, Args, 512) {
  walk_terms(args.task, kRanks * args.task.count, [&](auto& element, const auto& column, u64) {
    element = column.bits(args.task.rank);
  });
}

SYMHEAP_KERNEL(check_sums, Args, 512) {
  Task task = args.task;
  task.first = task.rank * task.count;
  Finding own = {0, ~u64(0), 0, 0};
  walk_terms(task, task.count, [&](u32 bits, const auto& column, u64 i) {
    if (!is_right(task, column, bits) && own.wrong++ == 0) own.first_wrong = i;
  });
  add_finding(*args.finding, own);
}
