// Two complementary binary trees: no rank talks to more than three others in a tree.
//
// Even blocks use one tree and odd blocks the other, so that a rank's links carry about the same
// load. The span moves in chunks, and one level works on a chunk while the next has the one before.
//
//   Up: wait for the children's chunks, add them to the own input, and write that to the parent.
//   Down: wait for the parent's chunk, and write it to the children and to the output.
//
// All writes go to the receiver's staging area: a span for each child, and one for the parent. The
// sender then releases its flag with the chunk's number. A sum has heard from every rank, so the
// area is free two epochs later. In place is safe: a chunk comes down only after it went up.
#pragma once

#include "prims/scope.cuh"
#include "prims/barrier.cuh"
#include "prims/multicast.cuh"

namespace symheap {

constexpr u32 kNobody = ~0u;
constexpr u32 kTreeChunks = 8;
#ifdef SYMHEAP_CHUNK_VECTORS  // only in tests on the simulator
constexpr u32 kLeastChunkVectors = SYMHEAP_CHUNK_VECTORS;
#else
// A smaller chunk would cost more in fences than its pipelining saves.
constexpr u32 kLeastChunkVectors = 1024;
#endif

struct TreeNode {
  u32 parent, children[2];
  u32 side;  // which child of its parent it is
};

// Positions are numbered as in a binary heap, where the first half has all the children. The second
// tree takes the ranks in reverse, so that the inner nodes of each are leaves of the other.
SYMHEAP_DEVICE TreeNode tree_node(u32 rank, bool mirrored) {
  const auto flip = [=](u32 n) { return n >= kRanks ? kNobody : mirrored ? kRanks - 1 - n : n; };
  const u32 at = flip(rank);
  return {
      at == 0 ? kNobody : flip((at - 1) / 2), {flip(2 * at + 1), flip(2 * at + 2)}, (at + 1) % 2};
}

template <class T>
class TreeRound {
 public:
  SYMHEAP_DEVICE explicit TreeRound(const Round& round)
      : round_(round), node_(tree_node(round.args.rank, blockIdx.x % 2)) {}

  SYMHEAP_DEVICE bool is_root() const { return node_.parent == kNobody; }

  [[nodiscard]] SYMHEAP_DEVICE bool up(Range chunk, u32 step) const {
    if (!wait(kReduce, threadIdx.x < 2 ? child(threadIdx.x) : kNobody, step)) return false;
    const Tensor<T> input = round_.input<T>();
    const Vec identity = Sum<T>::identity().rounded();
    const auto sums = summed<T, 3>([&](u32 k, u32 i) {
      if (k == 2) return input.load(i);
      return child(k) == kNobody ? identity : load_vec(slot(k, round_.args.rank) + i);
    });
    Vec* const to =
        is_root() ? slot(kFromParent, round_.args.rank) : slot(node_.side, node_.parent);
    transform(chunk, sums, write_to(to));
    notify(kReduce, threadIdx.x == 0 ? node_.parent : kNobody, step);
    return true;
  }

  [[nodiscard]] SYMHEAP_DEVICE bool down(Range chunk, u32 step, const Tensor<T>& output) const {
    if (!wait(kBroadcast, threadIdx.x == 0 ? node_.parent : kNobody, step)) return false;
    const auto sums = read_from(slot(kFromParent, round_.args.rank));
    if (child(0) != kNobody) {
      transform(chunk, sums, [&](u32 i, const Vec& sum) {
        store_vec(slot(kFromParent, child(0)) + i, sum);
        if (child(1) != kNobody) store_vec(slot(kFromParent, child(1)) + i, sum);
      });
      notify(kBroadcast, threadIdx.x < 2 ? child(threadIdx.x) : kNobody, step);
    }
    output.receive(chunk, sums);
    return true;
  }

 private:
  static constexpr u32 kFromParent = 2;

  SYMHEAP_DEVICE u32 child(u32 k) const { return k == 0 ? node_.children[0] : node_.children[1]; }

  SYMHEAP_DEVICE Vec* slot(u32 k, u32 rank) const {
    return round_.scratch(round_.args.staging).on(rank, u64(k) * round_.args.span);
  }

  // In these two, each thread names its own peer, or nobody.
  SYMHEAP_DEVICE bool wait(Phase phase, u32 sender, u32 step) const {
    return __syncthreads_and(sender == kNobody || wait_for_flag(round_, phase, sender, {step}));
  }

  SYMHEAP_DEVICE void notify(Phase phase, u32 receiver, u32 step) const {
    __syncthreads();
    const bool is_first = threadIdx.x == 0 && (phase == kReduce || is_root());
    if (receiver == kNobody || (is_first && round_.drops_signal())) return;
    u64* flag =
        round_.current(round_.args.flags).on<u64>(receiver, flag_slot(phase, round_.args.rank));
    store_flag<Order::kRelease>(flag, token_at(round_, step));
  }

  const Round& round_;
  const TreeNode node_;
};

template <class T, class Fabric, class Scope>
SYMHEAP_DEVICE bool double_tree(const Round& round, const Tensor<T>& output) {
  static_assert(!Scope::kCrossesNetwork,
                "across domains the plan runs two-shot, with trees on the rails");
  const TreeRound<T> tree(round);
  const u32 chunks = least(round.span().size() / kLeastChunkVectors + 1, kTreeChunks);
  const u32 length = (round.span().size() + 8 * chunks - 1) / (8 * chunks) * 8;

  round.delay_before(kEntry);
  // The root turns each chunk round at once; the others send all of theirs up first.
  const u32 lag = tree.is_root() ? 0 : chunks - 1;
#pragma unroll 1
  for (u32 step = 0; step < chunks + lag; ++step) {
    if (step < chunks && !tree.up(round.span().part(step, length), step)) return false;
    if (step == lag) round.delay_before(kExit);
    if (step >= lag && !tree.down(round.span().part(step - lag, length), step - lag, output))
      return false;
  }
  return true;
}

}  // namespace symheap
