// Fills the inputs of sums and checks their outputs. It follows data.cuh.

struct Args {
  const Task* tasks;
  Finding* findings;
  u64 task_count;
};

struct Generate {
  template <class F, Data kData>
  static SYMHEAP_DEVICE void run(const Task task, Finding& finding) {
    using Bits = typename F::Bits;
    if (first_index() == 0) finding = {0, ~u64(0), 0, 0};
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      guard(task.output, task.count * sizeof(Bits), i) = kPoison;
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
    if (task.is_fused) return;
    Finding own = {0, ~u64(0), 0, 0};
    for (u64 i = first_index(); i < 2 * kGuardBytes; i += index_stride()) {
      own.trampled += guard(task.output, task.count * sizeof(Bits), i) != kPoison;
    }
    for (u64 i = first_index(); i < task.count; i += index_stride()) {
      const Column<F, kData> column(task, i);
      const u32 bits = reinterpret_cast<const Bits*>(task.output)[i];
      own.digest += mix(i << 32 ^ i >> 32 ^ bits);
      if (!is_right(task, column, bits) && own.wrong++ == 0) own.first_wrong = i;
      if (task.input == task.output) continue;
      own.trampled += reinterpret_cast<const Bits*>(task.input)[i] != column.bits(task.rank);
    }
    add_finding(finding, own);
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
    in_format(args.tasks[t], [&](auto format) {
      run_in_format<Step, decltype(format)>(args.tasks[t], args.findings[t]);
    });
  }
}

// Fills each input, and poisons each output and the guard bytes around it.
SYMHEAP_KERNEL(generate, Args, 512) { run_tasks<Generate>(args); }

SYMHEAP_KERNEL(verify, Args, 512) { run_tasks<Verify>(args); }
