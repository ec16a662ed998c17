// The only file that includes NVSHMEM's device headers. It is linked into kernels that cross
// domains.

// NVSHMEM's headers assume these, and NVRTC brings none of them.
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>
#include <cooperative_groups.h>
#include <cuda_awbarrier_primitives.h>

// NVRTC's uint64_t is `unsigned long long`, so names would mangle unlike those in NVSHMEM's
// archive.
typedef unsigned long archive_uint64_t;
#define uint64_t archive_uint64_t

#include "device/nvshmem_defines.h"
#include "device/nvshmemx_defines.h"

#include "arch/errand.cuh"

// Its device state changes between minor versions.
static_assert(NVSHMEM_VENDOR_MAJOR_VERSION == SYMHEAP_NVSHMEM_MAJOR &&
                  NVSHMEM_VENDOR_MINOR_VERSION == SYMHEAP_NVSHMEM_MINOR,
              "these NVSHMEM headers are not those of the loaded library: set NVSHMEM_HOME");

// To a peer that it maps, NVSHMEM copies with the calling threads.
static __device__ bool is_copied(const void* to, unsigned long long bytes, int pe) {
  return bytes > 0 && nvshmem_ptr(to, pe) != nullptr;
}

// False, having done nothing, if that takes the whole block.
extern "C" __device__ bool symheap_put_by_thread(void* to, const void* from,
                                                 unsigned long long bytes, void* flag,
                                                 unsigned long long value, int pe) {
  uint64_t* const signal = static_cast<uint64_t*>(flag);
  const bool is_for_block = is_copied(to, bytes, pe);
  // NVSHMEM fences before it hands data to a transport, and a second fence would take 2 us. It does
  // not before its own stores.
  if (is_for_block || bytes == 0) __threadfence_system();
  if (is_for_block) return false;
  if (signal == nullptr) {
    nvshmem_putmem_nbi(to, from, bytes, pe);
  } else if (bytes > 0) {
    nvshmem_putmem_signal_nbi(to, from, bytes, signal, value, NVSHMEM_SIGNAL_SET, pe);
  } else {
    nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, pe);
  }
  return true;
}

// For those. It does nothing for the others.
extern "C" __device__ void symheap_put_by_block(void* to, const void* from,
                                                unsigned long long bytes, void* flag,
                                                unsigned long long value, int pe) {
  uint64_t* const signal = static_cast<uint64_t*>(flag);
  if (!is_copied(to, bytes, pe)) return;
  if (signal == nullptr) {
    nvshmemx_putmem_nbi_block(to, from, bytes, pe);
  } else {
    nvshmemx_putmem_signal_nbi_block(to, from, bytes, signal, value, NVSHMEM_SIGNAL_SET, pe);
  }
}

// NVSHMEM's own quiet, and its test of a signal, wait for the proxy thread without a deadline. Both
// are one exchange: a kernel raises a counter to the length of the proxy's queue, and the proxy
// echoes that when it is through. The functions below make the same exchange in two steps. It is no
// part of NVSHMEM's API, so releases whose source we have not read get the blocking calls.
namespace {

using symheap::Errand;

constexpr bool kKnowsProxy = NVSHMEM_VENDOR_MAJOR_VERSION == 3 && NVSHMEM_VENDOR_MINOR_VERSION <= 9;

// Later releases have several transports that the GPU drives, and name the one in use.
template <class State, class Kind = decltype(State::selected_device_transport)>
__device__ bool is_driven_by_gpu(const State& state, int /*preferred*/) {
  return state.selected_device_transport != Kind::NVSHMEMI_DEVICE_TRANSPORT_TYPE_PROXY;
}

template <class State>
__device__ bool is_driven_by_gpu(const State& state, long) {
  return state.ibgda_is_initialized;
}

__device__ bool takes_proxy(Errand errand) {
  const auto& state = nvshmemi_device_state_d;
  const int needs_none =
      errand == Errand::kShowArrivals ? NVSHMEMI_JOB_GPU_PROXY : NVSHMEMI_JOB_GPU_LDST;
  return state.job_connectivity > needs_none && state.proxy == NVSHMEMI_PROXY_FULL &&
         !is_driven_by_gpu(state, 0);
}

}  // namespace

extern "C" __device__ unsigned long long symheap_start_errand(Errand errand) {
  if constexpr (kKnowsProxy) {
    if (takes_proxy(errand)) {
      const auto& state = nvshmemi_device_state_d;
      // The request must not overtake the load that saw a signal.
      __threadfence();
      // The proxy flushes only if its queue has grown since the last time, and a pipeline's last
      // signals come with no put between them. A fence is the cheapest request that lengthens it.
      if (errand == Errand::kShowArrivals) nvshmem_fence();
      const unsigned long long queued =
          *static_cast<volatile uint64_t*>(state.proxy_channels_issue);
      uint64_t* const request = errand == Errand::kShowArrivals ? state.proxy_channels_cst_issue
                                                                : state.proxy_channels_quiet_issue;
      atomicMax(reinterpret_cast<unsigned long long*>(request), queued);
      return queued;
    }
  }
  if (errand == Errand::kCompletePuts) {
    nvshmem_quiet();
  } else {
    // A test that succeeds runs the step that makes a NIC's earlier writes visible.
    uint64_t zero = 0;
    nvshmem_uint64_test(&zero, NVSHMEM_CMP_EQ, 0);
  }
  return 0;
}

extern "C" __device__ bool symheap_is_done(Errand errand, unsigned long long ticket) {
  if constexpr (kKnowsProxy) {
    const auto& state = nvshmemi_device_state_d;
    const volatile uint64_t* const echo = errand == Errand::kShowArrivals
                                              ? state.proxy_channels_cst_ack
                                              : state.proxy_channels_quiet_ack;
    if (*echo < ticket) return false;
    __threadfence_system();
  }
  return true;
}
