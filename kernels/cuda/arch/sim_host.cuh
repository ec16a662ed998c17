// How simulated kernels call back into their scheduler. runtime/src/backend/sim/abi.rs is the other
// side.
#pragma once

namespace symheap::sim {

struct Lane;

struct Put {
  const void *to, *from;
  u64 bytes;
  const u64* flag;
  u64 value, pe;
};

enum class Access : u32 { kLoad, kStore, kPoll, kPost, kSignal, kProbe };
enum class Reach : u32 { kSystem, kGpu };
enum class Proxy : u32 { kGeneric, kMulticast, kBulk };
enum class Fence : u32 { kAlias, kBulk, kPreviousKernel, kPuts };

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
  bool (*test_signal)(Lane*, const u64* flag, u64 value, u32 pe);
  // Hears of every access while `Lane::observed` is set. If hostile, it makes the access too.
  void (*observe)(Lane*, const Operation*);
  void (*fence)(Lane*, Fence);
};

struct Dim {
  u32 x;
};

struct Lane {
  const Host* host;
  char* shared_memory;
  Dim thread, block, threads, blocks;
  bool observed, hostile;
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

}  // namespace symheap::sim
