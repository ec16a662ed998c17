"""Checks with PyTorch's tensors, on a GPU if there is one. The argument names the check."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import symheap


def filled(value, *shape, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


def assert_sums(communicator):
    ranks = communicator.world_size
    for data in [filled(0, 4, 1 << 12), communicator.empty((64, 1 << 12), torch.bfloat16)]:
        communicator.all_reduce(data.fill_(communicator.rank + 1))
        communicator.synchronize()
        assert (data == ranks * (ranks + 1) // 2).all()


def collectives():
    store = dist.PrefixStore("check", dist.distributed_c10d._get_default_store())
    with symheap.init(store=store, rank=RANK, world_size=RANKS) as communicator:
        assert_sums(communicator)
        wrong = [filled(1, 4, 4).T, filled(1, 4, dtype=torch.int64), torch.ones(4, device="meta")]
        for tensor in wrong + ([torch.ones(4)] if DEVICE == "cuda" else []):
            assert communicator.supports(tensor).detail.startswith("invalid input")

        gamma, normed = torch.nn.Parameter(filled(3, 64)), filled(0, 2, 64)
        codes = filled(0, 2, 64).to(torch.float8_e4m3fn)
        epilogue = symheap.Epilogue(
            filled(1, 2, 64),
            gamma,
            norm_out=normed,
            format=symheap.Format("fp8"),
            quant_out=codes,
            scale=filled(0.5, 1, dtype=torch.float32),
        )
        assert (communicator.all_reduce(filled(1, 2, 64), epilogue=epilogue) == RANKS + 1).all()
        assert (normed == 3).all() and (codes.float() == 6).all()

        gamma.data = filled(3, 32)
        assert "invalid gamma" in communicator.supports(normed, epilogue=epilogue).detail
        # More types than the native module remembers.
        for number in range(6):
            data = filled(1, 8).as_subclass(type(f"Kind{number}", (torch.Tensor,), {}))
            assert (communicator.all_reduce(data) == RANKS).all()

        buffer = communicator.session_buffer(1 << 20, 2, overlap_from=0)
        with buffer.session() as session:
            gathered = session.all_gather(filled(RANK, 3, 5))
            summed = session.reduce_scatter(filled(2, RANKS, 8))
            assert (summed.wait() == 2 * RANKS).all()
            assert gathered.wait()[:, 2, 4].tolist() == list(range(RANKS))
        buffer.close()

        if DEVICE == "cuda":
            assert_streams(communicator)


def blocking_stream():
    """Unlike PyTorch's own, it makes the default stream unusable while it is captured."""
    raw = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(raw), 0) == 0
    return torch.cuda.ExternalStream(raw.value)


def assert_streams(communicator):
    data = filled(0, 100, dtype=torch.float16)
    # Neither these streams nor, at first, this kernel have been used before the capture.
    for stream in [torch.cuda.Stream(), blocking_stream()]:
        graph = torch.cuda.CUDAGraph()
        communicator.barrier()
        with torch.cuda.graph(graph, stream=stream):
            # Each way to name the stream must land in the graph.
            for name in [None, stream, stream.cuda_stream]:
                communicator.all_reduce(data, method="two_shot", stream=name)
        for value in (1, 2, 3):
            data.fill_(value)
            graph.replay()
            assert (data == value * RANKS**3).all()


def skipping():
    communicator, data = symheap.init(timeout=2), filled(1, 64)
    communicator.prepare(data)
    verdict = None
    try:
        for _ in range(1 if RANK == 1 else 2):
            communicator.all_reduce(data)
        communicator.synchronize()
    except symheap.HangError as error:
        verdict = (error.verdict.kind, error.verdict.culprits, error.verdict.call)
        print(f"rank {RANK}: {error}")
    dist.barrier()
    assert RANK == 1 or verdict == ("not_issued", [1], 1), verdict


def pytorch_nvshmem():
    """Returns a check of PyTorch's own heap, after starting it."""
    symm_mem.set_backend("NVSHMEM")
    tensor = symm_mem.empty(64, dtype=torch.float32, device=DEVICE).fill_(RANK)
    handle = symm_mem.rendezvous(tensor, dist.group.WORLD.group_name)

    def check():
        torch.cuda.synchronize()
        dist.barrier()
        other = (RANK + 1) % RANKS
        assert (handle.get_buffer(other, (64,), torch.float32) == other).all()

    return check


def after_pytorch():
    check = pytorch_nvshmem()
    with symheap.init() as communicator:
        assert_sums(communicator)
    check()


def before_pytorch():
    with symheap.init() as communicator:
        check = pytorch_nvshmem()
        assert_sums(communicator)
    check()


if __name__ == "__main__":
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    RANK, RANKS = dist.get_rank(), dist.get_world_size()
    checks = [collectives, skipping, after_pytorch, before_pytorch]
    {check.__name__: check for check in checks}[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
