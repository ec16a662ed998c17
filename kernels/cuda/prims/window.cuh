// Symmetric pointers: a window says where a buffer is on every rank, and a view adds an offset.
#pragma once

#include "arch/arch.cuh"

namespace symheap {

// The ranks that map each other's memory. Kernels are compiled for this number.
constexpr u32 kRanks = SYMHEAP_RANKS;

// Passed by value, so that peers' addresses come from the constant bank and take no registers.
struct Window {
  char* multicast;  // null without hardware multicast
  char* peers[kRanks];
};

struct View {
  const Window& window;
  u64 offset = 0;

  // The address of element `index` on rank `peer`.
  template <class T = Vec>
  SYMHEAP_DEVICE T* on(u32 peer, u64 index = 0) const {
    return reinterpret_cast<T*>(window.peers[peer] + (offset + index * sizeof(T)));
  }

  // The address of element `index` on all ranks at once.
  template <class T = Vec>
  SYMHEAP_DEVICE T* on_all(u64 index = 0) const {
    return reinterpret_cast<T*>(window.multicast + (offset + index * sizeof(T)));
  }

  SYMHEAP_DEVICE View skip(u64 vectors) const { return {window, offset + vectors * sizeof(Vec)}; }
};

}  // namespace symheap
