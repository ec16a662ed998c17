// What broadcast and reduce share. Both are all_reduce/two_shot.cuh with one side cut down to the
// root, so every rank moves a shard and no link of the root's carries the message more than once.
#pragma once

#include "all_reduce/shard.cuh"
#include "prims/multicast.cuh"

namespace symheap {

// The root of a rank whose own domain does not hold it. Mirrored by kernels/src/abi.rs.
constexpr u32 kElsewhere = ~0u;

struct RootedArgs {
  CallArgs call;
  u64 root;  // in the domain
};

}  // namespace symheap
