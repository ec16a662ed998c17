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

// Its device state changes between minor versions.
static_assert(NVSHMEM_VENDOR_MAJOR_VERSION == SYMHEAP_NVSHMEM_MAJOR &&
                  NVSHMEM_VENDOR_MINOR_VERSION == SYMHEAP_NVSHMEM_MINOR,
              "these NVSHMEM headers are not those of the loaded library: set NVSHMEM_HOME");

extern "C" __device__ void symheap_put_signal(void* to, const void* from, unsigned long long bytes,
                                              void* flag, unsigned long long value, int pe) {
  uint64_t* const signal = static_cast<uint64_t*>(flag);
  if (bytes > 0) {
    nvshmemx_putmem_signal_nbi_block(to, from, bytes, signal, value, NVSHMEM_SIGNAL_SET, pe);
  } else if (threadIdx.x == 0) {
    nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, pe);
  }
}

// Unlike a bare load, this runs the step that makes a NIC's earlier writes visible.
extern "C" __device__ bool symheap_test_signal(void* flag, unsigned long long value) {
  return nvshmem_uint64_test(static_cast<uint64_t*>(flag), NVSHMEM_CMP_EQ, value);
}

extern "C" __device__ void symheap_complete_puts() { nvshmem_quiet(); }
