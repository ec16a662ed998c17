// FlashInfer's fused all-reduce, from the header in its wheel.

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>

#include <climits>
#include <map>

#include "peer.cuh"

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;

#define PATTERN(name) {#name, fusion::AllReduceFusionPattern::name}
// Before Blackwell its FP4 patterns write zeros.
const std::map<std::string, fusion::AllReduceFusionPattern> kPatterns = {
    PATTERN(kAllReduce),
    PATTERN(kARResidualRMSNorm),
    PATTERN(kARResidualRMSNormFP8Quant),
    PATTERN(kARResidualRMSNormOutFP8Quant),
    PATTERN(kARResidualRMSNormDynamicFP8Quant),
    PATTERN(kARResidualRMSNormOutDynamicFP8Quant),
    PATTERN(kARResidualRMSNormPerTokenGroupFP8PackedQuant),
    PATTERN(kARResidualRMSNormOutPerTokenGroupFP8PackedQuant),
    PATTERN(kARResidualRMSNormMXFP8Quant),
    PATTERN(kARResidualRMSNormOutMXFP8Quant),
};
#undef PATTERN

// Negative zero marks a one-shot slot as empty.
__global__ void mark_empty(uint32_t* slots, size_t words) {
  const size_t threads = gridDim.x * blockDim.x;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < words; at += threads) {
    slots[at] = 0x80008000;
  }
}

class FlashInfer : public Peer {
 public:
  FlashInfer(const Job& job, size_t max_bytes)
      // It keeps the size of a round in an int.
      : job_(job), one_shot_limit_(std::min<size_t>(max_bytes, INT_MAX / job.ranks / 16 * 16)) {
    const size_t round_bytes = job.ranks * one_shot_limit_;
    const size_t flag_bytes = job.ranks * fusion::details::kBarrierFlagCount * sizeof(int);
    // Every rank's two-shot buffer, barrier flags and three one-shot rounds; then control words.
    std::vector<void*> table;
    for (size_t bytes : {2 * max_bytes, flag_bytes, 3 * round_bytes}) {
      for (void* area : job.allocate_shared(bytes)) table.push_back(area);
    }
    table.push_back(upload<int>({0, 0, 0, int(round_bytes), 0}));
    workspace_ = upload(table);
    auto* slots = static_cast<uint32_t*>(table[2 * job.ranks + job.rank]);
    mark_empty<<<job.blocks, 1024, 0, job.stream>>>(slots, 3 * round_bytes / sizeof *slots);
    check(cudaGetLastError());
    job.settle();
  }

  const char* version() const override { return PEER_VERSION; }

  std::vector<Setting> settings(const Shape& shape) const override {
    const bool fits_one_shot = shape.bytes() <= one_shot_limit_;
    // That has one kernel, which adds in bf16.
    if (shape.has_experts() && fits_one_shot) return {{true, false}};
    if (kPatterns.count(shape.pattern) == 0) return {};
    std::vector<Setting> all;
    // Its Python interface allows two-shot only with more tokens than ranks.
    if (shape.tokens > job_.ranks) all = {{false, true}, {false, false}};
    if (!fits_one_shot) return all;
    for (bool early_trigger : {true, false}) {
      // With room for two grids each, some ranks could fill the GPU and shut the others out.
      if (early_trigger && job_.sharing.roomy) continue;
      for (bool fp32_acc : {true, false}) all.push_back({true, fp32_acc, early_trigger});
    }
    return all;
  }

  cudaError_t launch(const Call& call, const Setting& setting) const override {
    if (call.shape.has_experts()) return launch_flashinfer_moe(job_, workspace_, call);
    const auto pattern = kPatterns.find(call.shape.pattern);
    if (pattern == kPatterns.end()) fail("FlashInfer cannot run " + call.shape.pattern);
    fusion::AllReduceFusionParams<bf16> params{};
    params.pattern = pattern->second;
    params.nranks = job_.ranks;
    params.rank = job_.rank;
    params.stream = job_.stream;
    params.workspace = workspace_;
    params.size = call.shape.elements();
    params.hidden_dim = call.shape.hidden;
    params.allreduce_in = call.operands.input;
    params.residual_in = call.operands.residual;
    params.rms_gamma = call.operands.gamma;
    params.scale_factor = call.operands.scale;
    params.allreduce_out = call.operands.output;
    params.residual_out = call.operands.residual_out;
    params.norm_out = call.operands.norm_out;
    params.quant_out = call.operands.quant_out;
    params.scale_out = call.operands.scale_out;
    params.rms_eps = call.eps;
    params.weight_bias = call.weight_bias;
    params.block_quant_group_size = call.group_size;
    params.tma_aligned_mn = (call.shape.tokens + 3) / 4 * 4;
    params.use_oneshot = setting.one_shot;
    params.trigger_completion_at_end = !setting.early_trigger;
    return fusion::allreduce_fusion_op(params, job_.sharing.pdl, setting.fp32_acc);
  }

 private:
  const Job& job_;
  size_t one_shot_limit_;
  void** workspace_;
};

}  // namespace

std::unique_ptr<Peer> open_flashinfer(const Job& job, size_t max_bytes) {
  return std::make_unique<FlashInfer>(job, max_bytes);
}
