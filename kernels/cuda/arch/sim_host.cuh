// How simulated kernels call back into their scheduler. The other side is abi.rs and lane.rs in
// runtime/src/backend/sim.
#pragma once

namespace symheap::sim {

struct Lane;

struct Put {
  const void *to, *from;
  u64 bytes;
  const u64* flag;
  u64 value, pe;
};

enum class Access : u32 { kLoad, kStore, kPoll, kPost, kSignal, kProbe, kCount };
enum class Reach : u32 { kSystem, kGpu };
enum class Proxy : u32 { kGeneric, kMulticast, kBulk };
enum class Fence : u32 { kAlias, kBulk, kBulkShared, kPreviousKernel, kPuts, kArrivals };
enum class StageUse : u32 { kRead, kRefill };

// As a default argument, the line that called a primitive.
struct Line {
  const char* file;
  u32 number;
  static Line here(const char* file = __builtin_FILE(), u32 number = __builtin_LINE()) {
    return {file, number};
  }
};

struct Operation {
  Line line;
  Access access;
  Order order = Order::kRelaxed;
  Reach reach = Reach::kSystem;
  Proxy proxy = Proxy::kGeneric;
  const void* address = nullptr;
  void* data = nullptr;
  u64 bytes = 0;
};

struct Host {
  // Waits for the block's live threads; true if `vote` was true in all of them.
  bool (*sync_block)(Lane*, bool vote);
  // Waits for the warp's live lanes; returns the value that lane `source` passed.
  u32 (*shuffle)(Lane*, u32 value, u32 source);
  void (*spin)(Lane*, u32 spins);
  u64 (*now_ns)();
  // The ordinary address behind a multicast one on its `member`th rank; null past the last.
  char* (*multicast_member)(Lane*, const void* address, u32 member);
  void (*put)(Lane*, const Put*, const Line*);
  void (*let_land)(Lane*, const u64* word, u64 value, u32 pe);
  // Hears of every access while `Lane::observed` is set. If hostile, it makes the access too.
  void (*observe)(Lane*, const Operation*);
  // These four matter only in a hostile run. There, `fail` does not return.
  void (*fence)(Lane*, Fence);
  void (*use_stage)(Lane*, const void* barrier, StageUse, const Line*);
  void (*fail)(Lane*, const char* why, const Line*);
  bool (*is_removed)(Lane*, u32 site);
};

struct Dim {
  u32 x;
};

struct Lane {
  const Host* host;
  char* shared_memory;
  Dim thread, block, threads, blocks;
  bool observed, hostile;
  bool is_transport_busy;
};

// The running fiber. Per OS thread, since one process may run many ranks.
static thread_local Lane* lane;

// Runs a callback that may switch fibers.
template <class Callback>
inline auto suspend(Callback callback) {
  struct Resume {
    Lane* self = lane;
    ~Resume() { lane = self; }
  } resume;
  return callback(resume.self);
}

// Ends the run, where a GPU would fault or its behaviour would be undefined.
[[noreturn]] inline void fail(const char* why, Line line) {
  lane->host->fail(lane, why, &line);
  __builtin_trap();
}

// scripts/mutate-kernels wraps each barrier, fence and wait in one of these two. So a kernel is
// compiled once, and each run chooses what to leave out.
inline bool is_removed(u32 site) { return lane->host->is_removed(lane, site); }

// A wait that is left out says that it succeeded.
template <class Call>
inline auto unless_removed(u32 site, Call call) {
  return is_removed(site) ? decltype(call())(true) : call();
}

}  // namespace symheap::sim
