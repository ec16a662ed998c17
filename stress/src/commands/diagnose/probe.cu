// The probes of `stress diagnose`. With ACROSS_DOMAINS, `bounce` goes through the network.
#include "prims/wait.cuh"

using namespace symheap;

// Both structs are mirrored by prober.rs.
struct BulkArgs {
  Vec* to;
  const Vec* from;
  u64* wrong;
  u64 vectors;
  u64 key;
};

struct BounceArgs {
  Watch watch;
  u64* flag;       // this rank's, which only its partner of the round sets
  u64* peer_flag;  // in a domain, where this rank maps its partner's
  Vec* landing;    // across domains, each message brings `vectors` from `source` to here
  const Vec* source;
  long long* times;
  u64 last_signal;  // of all earlier probes
  u32 vectors, trips;
  u32 serves;    // whether this side sends first
  u32 pe, peer;  // the partner, as a put names it and as a `Poll` does
};

template <class Visit>
SYMHEAP_DEVICE void for_each_vector(const BulkArgs& args, Visit visit) {
  const u64 stride = u64(gridDim.x) * blockDim.x;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < args.vectors; i += stride) visit(i);
}

SYMHEAP_DEVICE u32 pattern(u64 key, u64 word) {
  const u64 mixed = (key << 32 | word) * 0x9e3779b97f4a7c15ull;
  return u32((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9ull >> 32) | 1;
}

SYMHEAP_KERNEL(fill, BulkArgs, 512) {
  for_each_vector(args, [&](u64 i) {
    Vec v;
    for (u32 w = 0; w < 4; ++w) v.word[w] = pattern(args.key, 4 * i + w);
    store_vec(args.to + i, v);
  });
}

SYMHEAP_KERNEL(copy, BulkArgs, 512) {
  for_each_vector(args, [&](u64 i) { store_vec(args.to + i, load_vec(args.from + i)); });
}

// Counts the words that are not what `fill` wrote, and leaves zeros, which `fill` never writes.
SYMHEAP_KERNEL(verify_and_clear, BulkArgs, 512) {
  u64 wrong = 0;
  for_each_vector(args, [&](u64 i) {
    const Vec v = load_vec(args.to + i);
    for (u32 w = 0; w < 4; ++w) wrong += v.word[w] != pattern(args.key, 4 * i + w);
    store_vec(args.to + i, Vec{});
  });
  if (wrong > 0) atomicAdd(args.wrong, wrong);
}

// The whole block calls it.
SYMHEAP_DEVICE void send(const BounceArgs& args, u64 signal) {
#ifdef ACROSS_DOMAINS
  put_signal(args.landing, args.source, args.vectors, args.flag, signal, args.pe);
#else
  if (threadIdx.x == 0) store_flag<Order::kRelease>(args.peer_flag, signal);
#endif
}

// One thread calls it. `absent` becomes the last time at which the signal had not come.
SYMHEAP_DEVICE bool receive(const BounceArgs& args, u64 signal, u64& absent) {
  u64 looked = absent;
  return wait_until(args.watch, {0, kUserKernel, 0}, [&] {
    absent = looked, looked = now_ns();
#ifdef ACROSS_DOMAINS
    let_land(args.flag, signal, args.pe);
#endif
    const u64 seen = load_flag<Order::kAcquire>(args.flag);
    return Poll{seen == signal, args.peer, signal, seen};
  });
}

// A signal goes to the partner and back, `trips` times, in one block.
//
// The server notes the time from sending until the answer was last seen to be missing. The partner
// notes the time from when it last saw the signal missing until it had answered. The difference
// was spent between the two, and no clocks are compared. A rank that loses its core or its GPU for
// a while can only make that difference smaller, so a busy machine does not look like a slow link.
SYMHEAP_KERNEL(bounce, BounceArgs, 512) {
  u64 before_answer = now_ns();
  for (u32 trip = 0; trip < args.trips; ++trip) {
    const u64 signal = args.last_signal + 1 + trip;
    if (args.serves) send(args, signal);
    const u64 sent = now_ns();
    u64 absent = args.serves ? sent : before_answer;
    if (!__syncthreads_and(threadIdx.x != 0 || receive(args, signal, absent))) return;
    before_answer = now_ns();
    if (!args.serves) send(args, signal);
    if (threadIdx.x == 0) args.times[trip] = args.serves ? absent - sent : now_ns() - absent;
  }
#ifdef ACROSS_DOMAINS
  if (threadIdx.x != 0) return;
  const u64 ticket = start_errand(Errand::kShowArrivals);
  // If this expires, the host hears of it from the communicator.
  static_cast<void>(wait_until(
      args.watch, {0, kUserKernel, 0}, [&] { return is_done(Errand::kShowArrivals, ticket); },
      [&] { return Poll{false, args.peer, ticket, 0}; }));
#endif
}
