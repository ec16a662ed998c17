// SGLang's push and pull kernels, from the header in its wheel, on the grids that it gives them.

#include <distributed/custom_all_reduce.cuh>

#include <algorithm>

#include "peer.cuh"

namespace {

namespace planes = sglang::device::distributed;

// Above the largest message for which SGLang itself pushes in one shot on Hopper.
constexpr size_t kOneShotPushLimit = 4 << 20;
// Its own choices on Hopper: the most blocks of a pull, and the most that a kernel stages.
constexpr int kMostPullBlocks = 64;
constexpr size_t kCopyKernelLimit = 8 << 20;
constexpr uint32_t kCopyThreads = 128;
constexpr uint32_t kVectorBytes = 16;

constexpr size_t divide_up(size_t count, size_t by) { return (count + by - 1) / by; }

template <uint32_t kRanks>
class SgLang : public Peer {
 public:
  SgLang(const Job& job, size_t max_bytes)
      : job_(job),
        slot_bytes_(std::max(kOneShotPushLimit, 2 * divide_up(max_bytes, kRanks * 512) * 512)),
        // Two epochs of one slot a rank, in which zero means empty.
        slots_(job.allocate_shared(2 * kRanks * slot_bytes_)),
        epoch_(allocate<planes::EpochCounter>(1)),
        staging_(job.allocate_shared(max_bytes)),
        semaphores_(job.allocate_shared(kMostPullBlocks * sizeof(planes::Semaphore))) {}

  const char* version() const override { return PEER_VERSION; }

  // The pulls come first, since they are not known to hang.
  std::vector<Setting> settings(const Shape& shape) const override {
    if (shape.fused()) return {};
    std::vector<Setting> all;
    for (Buffers buffers : {Buffers::kSymmetric, Buffers::kRegistered, Buffers::kOrdinary}) {
      for (bool one_shot : {false, true}) {
        all.push_back({.one_shot = one_shot, .pull = true, .buffers = buffers});
      }
    }
    all.push_back({.one_shot = false});
    if (shape.bytes() <= kOneShotPushLimit) all.push_back({.one_shot = true});
    return all;
  }

  cudaError_t launch(const Call& call, const Setting& setting) const override {
    if (!setting.pull) return push(call, setting.one_shot);
    if (setting.buffers == Buffers::kOrdinary) return staged_pull(call, setting.one_shot);
    // In a graph, SGLang registers its inputs, and its kernels read their addresses from a table.
    if (setting.buffers == Buffers::kRegistered) {
      return pull<true>(call, setting.one_shot, call.operands.inputs, job_.sharing.pdl);
    }
    return pull<false>(call, setting.one_shot, call.operands.inputs, job_.sharing.pdl);
  }

 private:
  template <typename... Parameters, typename... Arguments>
  cudaError_t start(void (*kernel)(Parameters...), uint32_t blocks, uint32_t threads, bool pdl,
                    Arguments... arguments) const {
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, job_.stream, &overlap, pdl};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  cudaError_t push(const Call& call, bool one_shot) const {
    sglang::AllReducePushParams<kRanks> params{};
    params.input = call.operands.input;
    params.output = call.operands.output;
    params.num_vecs = call.shape.bytes() / kVectorBytes;
    params.rank = job_.rank;
    params.ws.counter = epoch_;
    params.ws.slot_bytes = slot_bytes_;
    for (uint32_t peer = 0; peer < kRanks; ++peer) {
      params.ws.workspaces[peer] = static_cast<uint8_t*>(slots_[peer]);
    }
    const auto kernel = one_shot ? sglang::all_reduce_1shot_push_kernel<bf16, kRanks, true>
                                 : sglang::all_reduce_2shot_push_kernel<bf16, kRanks, true>;
    const uint32_t threads = sglang::choose_block_size(params.num_vecs);
    return start(kernel, job_.blocks, threads, job_.sharing.pdl, params);
  }

  // One shot writes the call's output. Two shots leave the sums in `sources`.
  template <bool kByTable>
  cudaError_t pull(const Call& call, bool one_shot, void* const* sources, bool pdl) const {
    sglang::AllReducePullParams<kRanks> params{};
    params.output = call.operands.output;
    params.num_vecs = call.shape.bytes() / kVectorBytes;
    params.rank = job_.rank;
    params.graph_params = kByTable ? call.operands.input_table : nullptr;
    for (uint32_t peer = 0; peer < kRanks; ++peer) {
      params.ws.workspaces[peer] = static_cast<uint8_t*>(sources[peer]);
      params.ws.semaphores[peer] = static_cast<planes::Semaphore*>(semaphores_[peer]);
    }
    using Vector = sglang::device::AlignedVector<__nv_bfloat162, 4>;
    using Access = sglang::LoadStoreImpl<Vector, kRanks, kByTable>;
    const auto kernel = one_shot ? sglang::all_reduce_1shot_pull_kernel<Access, bf16, kRanks, true>
                                 : sglang::all_reduce_2shot_pull_kernel<Access, bf16, kRanks, true>;
    const uint32_t threads =
        sglang::choose_block_size(divide_up(params.num_vecs, one_shot ? 1 : kRanks));
    return start(kernel, std::min(job_.blocks, kMostPullBlocks), threads, pdl, params);
  }

  cudaError_t staged_pull(const Call& call, bool one_shot) const {
    const size_t bytes = call.shape.bytes();
    void* const staged = staging_[job_.rank];
    // Only a kernel can be overlapped.
    const bool pdl = job_.sharing.pdl && bytes <= kCopyKernelLimit;
    if (const cudaError_t error = copy(staged, call.operands.input, bytes)) return error;
    if (const cudaError_t error = pull<false>(call, one_shot, staging_.data(), pdl)) return error;
    return one_shot ? cudaSuccess : copy(call.operands.output, staged, bytes);
  }

  cudaError_t copy(void* to, const void* from, size_t bytes) const {
    if (bytes > kCopyKernelLimit) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, job_.stream);
    }
    const uint32_t vectors = bytes / kVectorBytes;
    return start(sglang::memcpy_kernel<kVectorBytes>, divide_up(vectors, kCopyThreads),
                 kCopyThreads, job_.sharing.pdl, to, from, vectors);
  }

  const Job& job_;
  size_t slot_bytes_;
  std::vector<void*> slots_;
  planes::EpochCounter* epoch_;
  std::vector<void*> staging_, semaphores_;
};

}  // namespace

std::unique_ptr<Peer> open_sglang(const Job& job, size_t max_bytes) {
  if (job.ranks == 2) return std::make_unique<SgLang<2>>(job, max_bytes);
  if (job.ranks == 4) return std::make_unique<SgLang<4>>(job, max_bytes);
  return std::make_unique<SgLang<8>>(job, max_bytes);
}
