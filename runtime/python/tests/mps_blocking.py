"""Shows, with nothing of symheap, when MPS lets one process's waiting kernel hold up another's.

One process spins in some blocks, as a collective does while it waits, and then queues a matmul on a
second stream. The other process meanwhile times a small matmul of its own. If that lasts as long as
the spin, a collective between the two would have hung. Run it under `scripts/shared-gpu -np N`.
"""

import ctypes
import multiprocessing
import time

import torch

SPIN_SECONDS = 0.4
PATIENCE = 20
SPIN = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 duration) {
  .reg .u64 end, now;
  .reg .pred is_early;
  ld.param.u64 end, [duration];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 is_early, now, end;
  @is_early bra again;
  ret;
}
"""


def load_spin():
    """Gives what launches it on the default stream."""
    cuda, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuModuleLoadData(ctypes.byref(module), SPIN) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin") == 0

    def launch(blocks):
        duration = ctypes.c_uint64(int(SPIN_SECONDS * 1e9))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(duration))
        assert cuda.cuLaunchKernel(kernel, blocks, 1, 1, 512, 1, 1, 0, None, arguments, None) == 0

    return launch


def run(is_spinner, barrier):
    sms, side = torch.cuda.get_device_properties(0).multi_processor_count, torch.cuda.Stream()
    matrix = torch.ones([4096 if is_spinner else 1024] * 2, dtype=torch.bfloat16, device="cuda")
    product, spin = torch.empty_like(matrix), load_spin()

    def matmul_seconds():
        began = time.monotonic()
        with torch.cuda.stream(side):
            torch.mm(matrix, matrix, out=product)
        side.synchronize()
        return time.monotonic() - began

    matmul_seconds()
    for blocks in sorted({max(1, sms * eighths // 8) for eighths in range(9)}):
        torch.cuda.synchronize()
        barrier.wait(PATIENCE)
        if is_spinner:
            spin(blocks)
            time.sleep(SPIN_SECONDS / 40)
            matmul_seconds()
        else:
            time.sleep(SPIN_SECONDS / 8)
            print(f"{blocks} blocks spin on {sms} SMs: the other waits {matmul_seconds():.4f} s")


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(2)
    for is_spinner in (True, False):
        fork.Process(target=run, args=(is_spinner, barrier)).start()
