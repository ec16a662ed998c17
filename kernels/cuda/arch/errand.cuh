// What a kernel can ask of its own transport.
#pragma once

namespace symheap {

enum class Errand {
  kShowArrivals,  // make the data of the signals that this block has seen visible on this GPU
  kCompletePuts,  // see that the puts of this rank's earlier kernels have landed
};

}  // namespace symheap
