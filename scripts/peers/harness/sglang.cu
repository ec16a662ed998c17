// SGLang's two push kernels, from the header in its wheel, on the grid that it gives them.

#include <distributed/custom_all_reduce.cuh>

#include <algorithm>

#include "peer.cuh"

namespace {

// Above the largest message for which SGLang itself pushes in one shot on Hopper.
constexpr size_t kOneShotLimit = 4 << 20;
constexpr size_t kVectorBytes = 16;

class SgLang : public Peer {
 public:
  SgLang(const Job& job, size_t max_bytes)
      : job_(job),
        slot_bytes_(std::max(kOneShotLimit, 2 * max_bytes / job.ranks)),
        // Two epochs of one slot a rank, in which zero means empty.
        slots_(job.allocate_shared(2 * job.ranks * slot_bytes_)),
        epochs_(allocate<sglang::device::distributed::Counter>(job.sms)) {}

  const char* version() const override { return PEER_VERSION; }

  std::vector<Setting> settings(const Shape& shape) const override {
    if (shape.fused()) return {};
    // On a shared GPU its two-shot hangs at 32 MiB with 4 and 8 ranks.
    if (job_.ranks > 2 && shape.bytes() > 16 << 20) return {};
    if (shape.bytes() > kOneShotLimit) return {{false}};
    return {{false}, {true}};
  }

  cudaError_t launch(const Call& call, const Setting& setting) const override {
    if (job_.ranks == 2) return push<2>(call, setting.one_shot);
    if (job_.ranks == 4) return push<4>(call, setting.one_shot);
    return push<8>(call, setting.one_shot);
  }

 private:
  template <uint32_t kRanks>
  cudaError_t push(const Call& call, bool one_shot) const {
    sglang::AllReducePushParams<kRanks> params{};
    params.input = call.operands.input;
    params.output = call.operands.output;
    params.num_vecs = call.shape.bytes() / kVectorBytes;
    params.rank = job_.rank;
    params.ws.counter = epochs_;
    params.ws.slot_bytes = slot_bytes_;
    for (uint32_t peer = 0; peer < kRanks; ++peer) {
      params.ws.workspaces[peer] = static_cast<uint8_t*>(slots_[peer]);
    }

    cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
    pdl.val.programmaticStreamSerializationAllowed = 1;
    const dim3 grid(job_.sms), block(sglang::choose_block_size(params.num_vecs));
    const cudaLaunchConfig_t config{grid, block, 0, job_.stream, &pdl, 1};
    const auto kernel = one_shot ? sglang::all_reduce_1shot_push_kernel<bf16, kRanks, true>
                                 : sglang::all_reduce_2shot_push_kernel<bf16, kRanks, true>;
    return cudaLaunchKernelEx(&config, kernel, params);
  }

  const Job& job_;
  size_t slot_bytes_;
  std::vector<void*> slots_;
  sglang::device::distributed::Counter* epochs_;
};

}  // namespace

std::unique_ptr<Peer> open_sglang(const Job& job, size_t max_bytes) {
  return std::make_unique<SgLang>(job, max_bytes);
}
