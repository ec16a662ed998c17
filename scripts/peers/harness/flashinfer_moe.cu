// FlashInfer's all-reduce after a MoE finalize, from the header in its wheel.

#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>

#include "peer.cuh"

cudaError_t launch_flashinfer_moe(const Job& job, void** workspace, const Call& call) {
  namespace moe = flashinfer::trtllm_moe_allreduce_fusion;
  // It rounds its grid down to clusters of this size, which would leave 8 blocks of 14.
  constexpr int kCluster = 8;

  moe::MoeFinalizeAllReduceFusionParams<bf16> params{};
  params.nranks = job.ranks;
  params.rank = job.rank;
  params.stream = job.stream;
  params.workspace = workspace;
  params.size = call.shape.elements();
  params.hidden_dim = call.shape.hidden;
  params.top_k = Experts::kTopK;
  params.allreduce_in = call.operands.experts.out;
  params.expanded_idx_to_permuted_idx = call.operands.experts.row_of;
  params.expert_scale_factor = call.operands.experts.weight;
  params.shared_expert_output = call.operands.input;
  params.residual_in = call.operands.residual;
  params.rms_gamma = call.operands.gamma;
  params.residual_out = call.operands.residual_out;
  params.norm_out = call.operands.norm_out;
  params.rms_eps = call.eps;
  params.weight_bias = call.weight_bias;

  struct Restore {
    int sms = sms_to_report;
    ~Restore() { sms_to_report = sms; }
  } restore;
  sms_to_report = (job.blocks + kCluster / 2) / kCluster * kCluster;
  return moe::moefinalize_allreduce_fusion_op(params, job.sharing.pdl);
}
