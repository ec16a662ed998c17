// The ways in which ranks can share the GPU, in the order in which scripts/peers/run tries them.
//
// MPS lets a client use so many pairs of SMs, but reserves none. Where other ranks' blocks partly
// fill a rank's pairs, some of its grid never starts, and a kernel that waits for all of it hangs.
// With twice the percentage, a rank has a pair for each block, and still no more blocks.
#pragma once

#include <string>

struct Sharing {
  std::string name;
  // The ranks have twice their share of the MPS percentage.
  bool roomy;
  bool pdl;
  // A rank has a block for so many of the SMs in its share.
  int sms_per_block;
};

inline const Sharing kSharings[] = {
    {"even", false, true, 1},
    {"roomy", true, true, 1},
    {"roomy_no_pdl", true, false, 1},
    {"roomy_half", true, false, 2},
};

// The peers size their grids by the number of SMs. Unless this is 0, they are told it instead.
inline int sms_to_report = 0;
