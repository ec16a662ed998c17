// A planted defect, which edits.rs puts into prims/wait.cuh.

// Hides an arrival from one wait for a while, so that the time counts as waiting for that peer.
// `Status::spare` is null, or points to the nanoseconds for each `Poll::peer`.
struct LateTraffic {
  const Watch& watch;
  const Site& site;
  u64 due = 0;

  SYMHEAP_DEVICE bool has_come(const Poll& poll) {
    if (!poll.arrived || site.phase == kOwnBlocks) return poll.arrived;
    if (due == 0) {
      const u64 table = load_flag<Order::kAcquire>(&watch.status->spare);
      const u64* const delays = reinterpret_cast<const u64*>(table);
      const u64 delay = table == 0 ? 0 : load_flag<Order::kRelaxed>(delays + poll.peer);
      if (delay == 0) return true;
      due = now_ns() + delay;
    }
    return now_ns() >= due;
  }
};
