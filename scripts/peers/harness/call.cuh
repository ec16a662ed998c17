// One bf16 all-reduce, plain or fused, in terms that belong to no library.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <string>

#include "job.cuh"

using bf16 = __nv_bfloat16;

// The elements of a vector, of which a row has a whole number, and of the longest row.
constexpr int kVector = 8, kMaxHidden = 65536;

struct Shape {
  std::string pattern;
  int tokens, hidden;

  size_t elements() const { return size_t(tokens) * hidden; }
  size_t bytes() const { return elements() * sizeof(bf16); }
  bool fused() const { return pattern != "kAllReduce"; }
  bool names(const char* part) const { return pattern.find(part) != std::string::npos; }
  bool has_experts() const { return names("MoEFinalize"); }
};

// What a MoE finalize adds up for each token, besides the call's input.
struct Experts {
  static constexpr int kTopK = 8;
  bf16 *out, *weight;
  int* row_of;

  static Experts with_room_for(size_t elements) {
    const size_t choices = elements / kVector * kTopK;
    return {allocate<bf16>(kTopK * elements), allocate<bf16>(choices), allocate<int>(choices)};
  }
};

// Device memory for every pattern; each writes only its own outputs.
struct Operands {
  bf16 *input, *residual, *gamma;
  float* scale;
  bf16 *output, *residual_out, *norm_out;
  uint8_t *quant_out, *scale_out;
  // Every rank's input as mapped here, and that list in device memory.
  void* inputs[kMaxRanks];
  void** input_table;
  // Null unless the caller adds them.
  Experts experts;

  // Collective.
  static Operands with_room_for(const Job& job, size_t elements, float scale) {
    Operands made{};
    const std::vector<void*> inputs = job.allocate_shared(elements * sizeof(bf16));
    std::copy(inputs.begin(), inputs.end(), made.inputs);
    made.input = static_cast<bf16*>(inputs[job.rank]);
    made.input_table = upload(inputs);
    made.scale = upload<float>({scale});
    for (bf16** tensor :
         {&made.residual, &made.gamma, &made.output, &made.residual_out, &made.norm_out}) {
      *tensor = allocate<bf16>(elements);
    }
    made.quant_out = allocate<uint8_t>(elements);
    made.scale_out = allocate<uint8_t>(scale_bytes(elements));
    return made;
  }

  // Fills the output tensors with NaN, so that an unwritten element is a wrong one.
  void poison(size_t elements) const {
    for (bf16* tensor : {output, residual_out, norm_out}) {
      check(cudaMemset(tensor, 0xff, elements * sizeof(bf16)));
    }
    check(cudaMemset(quant_out, 0xff, elements));
    check(cudaMemset(scale_out, 0xff, scale_bytes(elements)));
  }

 private:
  // MXFP8 has a scale for 32 elements, in tiles of 128 rows.
  static size_t scale_bytes(size_t elements) { return elements + 128 * kMaxHidden / 32; }
};

struct Call {
  Shape shape;
  Operands operands;
  float eps = 1e-6f, weight_bias = 0;
  int group_size = 128;
};

// Other ranks read symmetric and registered inputs where they lie.
enum class Buffers { kOrdinary, kRegistered, kSymmetric };

// The choices that a library leaves to its caller.
struct Setting {
  bool one_shot, fp32_acc = true, early_trigger = false, pull = false;
  Buffers buffers = Buffers::kOrdinary;

  // The sums replace the input.
  bool in_place() const { return pull && !one_shot && buffers != Buffers::kOrdinary; }

  std::string name() const {
    return std::string(one_shot ? "one_shot" : "two_shot") + (fp32_acc ? "" : ", bf16 sums") +
           (early_trigger ? ", early trigger" : "") + (in_place() ? ", in place" : "");
  }

  const char* buffers_name() const {
    if (buffers == Buffers::kOrdinary) return "ordinary";
    return buffers == Buffers::kRegistered ? "registered" : "symmetric";
  }
};
