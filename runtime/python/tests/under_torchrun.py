"""Checks with PyTorch's tensors, on a GPU if there is one. The arguments name the checks."""

import contextlib
import ctypes

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from pytorch_rank import DEVICE, RANK, RANKS, filled, run_named

import symheap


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
        wrong = [filled(1, 4, 4).T, filled(1, 4, dtype=torch.int16), torch.ones(4, device="meta")]
        for tensor in wrong + ([torch.ones(4)] if DEVICE == "cuda" else []):
            assert communicator.supports(tensor).detail.startswith("invalid input")

        own = filled(1, 1 << 16)
        assert communicator.register(own) == (DEVICE == "cuda")
        assert (communicator.all_reduce(own, method="two_shot") == RANKS).all()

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

        assert_freed_tensors_are_refused(communicator)
        assert_a_break_ends_a_session(communicator)
        assert_group_scales_are_column_major(communicator)
        if DEVICE == "cuda":
            assert_streams(communicator)


def raises(kind, words, call):
    try:
        call()
    except kind as error:
        return words in str(error)
    return False


def spoils_gradient(saved, write):
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    write()
    return raises(RuntimeError, "modified by an inplace operation", loss.backward)


def autograd():
    with symheap.init() as communicator:
        assert_autograd_hears_of_writes(communicator)


def assert_autograd_hears_of_writes(communicator):
    own, whole, residual, normed = (filled(1, *rows, 64) for rows in [[], [RANKS], [], []])
    gamma = torch.nn.Parameter(filled(1, 64))
    epilogue = symheap.Epilogue(residual, gamma, norm_out=normed)
    symmetric = communicator.empty(64, torch.bfloat16)
    for saved, write in [
        (own, lambda: communicator.all_reduce(own)),
        (whole, lambda: communicator.all_reduce(whole[0])),
        (gamma, lambda: communicator.all_reduce(gamma)),
        (whole, lambda: communicator.all_gather(own, whole)),
        (own, lambda: communicator.reduce_scatter(whole, own)),
        (residual, lambda: communicator.all_reduce(own, epilogue=epilogue)),
        (normed, lambda: communicator.all_reduce(own, epilogue=epilogue)),
        (symmetric[8:], lambda: communicator.free(symmetric)),
        # What older versions of PyTorch get.
        (own, lambda: symheap._frameworks._write_nothing((own,))),
    ]:
        assert spoils_gradient(saved, write)
    for saved in [own, gamma]:
        assert not spoils_gradient(saved, lambda: communicator.all_reduce(own, epilogue=epilogue))

    buffer = communicator.session_buffer(1 << 12, 2)
    with contextlib.ExitStack() as block:
        session = block.enter_context(buffer.session())
        (in_place,) = session.scatter_inputs([whole.shape], whole.dtype)
        assert spoils_gradient(in_place.fill_(1), lambda: session.reduce_scatter(in_place))
        assert spoils_gradient(session.all_gather(own).wait()[0], block.close)

    with torch.inference_mode(), buffer.session() as session:
        inferred = communicator.all_reduce(filled(1, 64))
        session.all_gather(inferred).wait()
    symheap._frameworks._write_nothing((inferred,))
    assert (communicator.all_reduce(inferred) == RANKS**2).all()
    buffer.close()


def assert_freed_tensors_are_refused(communicator):
    old = communicator.empty(64, torch.bfloat16)
    communicator.free(old)
    new = communicator.empty(64, torch.bfloat16).fill_(1)
    assert new.data_ptr() == old.data_ptr()
    assert raises(symheap.InvalidArgumentError, "freed", lambda: communicator.free(old.detach()))
    assert raises(symheap.InvalidArgumentError, "freed", lambda: communicator.all_reduce(old[8:]))
    assert (communicator.all_reduce(new) == RANKS).all()
    communicator.free(new.view(8, 8))
    communicator.free(communicator.empty(0, torch.bfloat16))


def assert_a_break_ends_a_session(communicator):
    count = 1 << 18
    buffer = communicator.session_buffer(communicator.session_bytes([2 * count]), 1, overlap_from=0)

    def gathering(value):
        with buffer.session() as session:
            yield session.all_gather(filled(value, count))

    for _ in gathering(1):
        break
    for pending in gathering(2):
        assert (pending.wait() == 2).all()
    buffer.close()


def assert_group_scales_are_column_major(communicator):
    tokens, groups = 6, 5
    gamma = (4.0 ** torch.arange(groups, device=DEVICE)).repeat_interleave(128).bfloat16()
    data = torch.randn(tokens, groups * 128, device=DEVICE).bfloat16()
    normed, codes = torch.empty_like(data), torch.empty_like(data, dtype=torch.float8_e4m3fn)
    for name, columns, dtype in [
        ("group_fp8", 2, torch.int32),
        ("group_fp8_f32", groups, torch.float32),
    ]:
        scales = torch.empty_strided((tokens, columns), (1, 8), dtype=dtype, device=DEVICE)
        outputs = {"norm_out": normed, "quant_out": codes, "scale_out": scales}
        format = symheap.Format(name)
        epilogue = symheap.Epilogue(torch.zeros_like(data), gamma, format=format, **outputs)
        communicator.all_reduce(data, epilogue=epilogue)
        if dtype == torch.int32:
            scales = 2 ** (scales.contiguous().view(torch.uint8)[:, :groups] - 127.0)
        largest = normed.double().view(tokens, groups, 128).abs().amax(2)
        assert torch.allclose(scales.double(), 2 ** (largest / 448).log2().ceil())
        expected = (normed.float() / scales.repeat_interleave(128, 1)).to(codes.dtype)
        assert torch.allclose(codes.float(), expected.float(), rtol=0.13)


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


def memory_pool():
    with symheap.init() as communicator:
        if DEVICE != "cuda":
            with contextlib.suppress(symheap.UnsupportedError):
                raise AssertionError(communicator.memory_pool())
            print("NOT RUN: the memory pool, for want of a GPU")
            return
        pool = communicator.memory_pool(64 << 20)
        with torch.cuda.use_mem_pool(pool):
            held = [filled(7, 1 << 20) for _ in range(RANK)]
            data, normed = filled(RANK + 1, 512, 4096), filled(0, 512, 4096)
        assert "no copy" in communicator.supports(data).detail
        total = RANKS * (RANKS + 1) // 2
        assert (communicator.all_reduce(data) == total).all()

        epilogue = symheap.Epilogue(filled(1, 512, 4096), filled(3, 4096), norm_out=normed)
        communicator.prepare(data, epilogue=epilogue)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            residual = communicator.all_reduce(data, epilogue=epilogue)
        graph.replay()
        assert (residual == RANKS * total + 1).all() and (normed == 3).all()
        with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.use_mem_pool(pool):
            raise AssertionError(filled(0, 64 << 20).shape)
    assert all((own == 7).all() for own in held), "tensors outlive the job"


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
    run_named(collectives, autograd, memory_pool, after_pytorch, before_pytorch)
