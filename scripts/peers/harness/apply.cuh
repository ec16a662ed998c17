// `harness apply`: runs FlashInfer once on each case in a folder.
//
// A line of FOLDER/cases is
//   NAME PATTERN TOKENS HIDDEN ONE_SHOT FP32_ACC EPS WEIGHT_BIAS SCALE GROUP_SIZE
// Tensors are raw files called NAME.TENSOR. Those that differ by rank are NAME.TENSOR.RANK.
#pragma once

#include <algorithm>
#include <fstream>

#include "peer.cuh"

struct Case {
  std::string name;
  Call call;
  Setting setting;
  float scale;
};

inline std::vector<Case> read_cases(const std::string& path) {
  std::ifstream file(path);
  std::vector<Case> cases;
  for (Case next{}; file >> next.name; cases.push_back(next)) {
    Call& call = next.call;
    file >> call.shape.pattern >> call.shape.tokens >> call.shape.hidden >> next.setting.one_shot >>
        next.setting.fp32_acc >> call.eps >> call.weight_bias >> next.scale >> call.group_size;
    if (!file) fail(path + " has a bad line for " + next.name);
  }
  if (cases.empty()) fail("found no cases in " + path);
  return cases;
}

inline void load(const std::string& path, void* tensor, size_t bytes) {
  std::vector<char> host(bytes);
  if (!std::ifstream(path, std::ios::binary).read(host.data(), bytes)) fail("cannot read " + path);
  check(cudaMemcpy(tensor, host.data(), bytes, cudaMemcpyHostToDevice));
}

inline void save(const std::string& path, const void* tensor, size_t bytes) {
  std::vector<char> host(bytes);
  check(cudaMemcpy(host.data(), tensor, bytes, cudaMemcpyDeviceToHost));
  std::ofstream file(path, std::ios::binary);
  if (!file.write(host.data(), bytes).flush()) fail("cannot write " + path);
}

// Collective.
inline void apply(const Job& job, const std::string& folder) {
  std::vector<Case> cases = read_cases(folder + "/cases");
  size_t max_bytes = 0;
  for (const Case& each : cases) max_bytes = std::max(max_bytes, each.call.shape.bytes());
  const std::unique_ptr<Peer> peer = open_flashinfer(job, max_bytes);

  for (auto& [name, call, setting, scale] : cases) {
    const std::string stem = folder + "/" + name, own = "." + std::to_string(job.rank);
    const size_t elements = call.shape.elements(), bytes = call.shape.bytes();
    const Operands& operands = call.operands = Operands::with_room_for(job, elements, scale);
    load(stem + ".input" + own, operands.input, bytes);
    load(stem + ".residual", operands.residual, bytes);
    load(stem + ".gamma", operands.gamma, call.shape.hidden * sizeof(bf16));
    operands.poison(elements);
    job.settle();
    check(peer->launch(call, setting));
    job.settle();
    save(stem + ".output" + own, operands.output, bytes);
    save(stem + ".residual_out" + own, operands.residual_out, bytes);
    save(stem + ".norm_out" + own, operands.norm_out, bytes);
    save(stem + ".quant_out" + own, operands.quant_out, elements);
    save(stem + ".scale_out" + own, operands.scale_out, elements);
  }
}
