// One bf16 all-reduce, plain or fused, in terms that belong to no library.
#pragma once

#include <cuda_bf16.h>

#include <string>

#include "job.cuh"

using bf16 = __nv_bfloat16;

struct Shape {
  std::string pattern;
  int tokens, hidden;

  size_t elements() const { return size_t(tokens) * hidden; }
  size_t bytes() const { return elements() * sizeof(bf16); }
  bool fused() const { return pattern != "kAllReduce"; }
};

// Device memory for every pattern; each writes only its own outputs.
struct Operands {
  bf16 *input, *residual, *gamma;
  float* scale;
  bf16 *output, *residual_out, *norm_out;
  uint8_t *quant_out, *scale_out;

  static Operands with_room_for(size_t elements, float scale) {
    const auto tensor = [&] { return allocate<bf16>(elements); };
    const auto bytes = [&] { return allocate<uint8_t>(elements); };
    return {tensor(), tensor(), tensor(), upload<float>({scale}), tensor(), tensor(),
            tensor(), bytes(),  bytes()};
  }

  // Fills the output tensors with NaN, so that an unwritten element is a wrong one.
  void poison(size_t elements) const {
    for (bf16* tensor : {output, residual_out, norm_out}) {
      check(cudaMemset(tensor, 0xff, elements * sizeof(bf16)));
    }
    check(cudaMemset(quant_out, 0xff, elements));
  }
};

struct Call {
  Shape shape;
  Operands operands;
  float eps = 1e-6f, weight_bias = 0;
  int group_size = 128;
};

// The choices that a library leaves to its caller.
struct Setting {
  bool one_shot, fp32_acc = true, early_trigger = false;

  std::string name() const {
    return std::string(one_shot ? "one_shot" : "two_shot") + (fp32_acc ? "" : ", bf16 sums") +
           (early_trigger ? ", early trigger" : "");
  }
};
