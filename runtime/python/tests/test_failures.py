import ctypes
import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from ranks import MemoryStore, integers, job, on_threads, start

import symheap


class OnGpu:
    """A NumPy array whose capsule claims to be on a GPU."""

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, **_):
        capsule = np.ones(4, np.float32).__dlpack__()
        content = ctypes.pythonapi.PyCapsule_GetPointer
        content.restype, content.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int32.from_address(content(capsule, b"dltensor") + 8).value = 2
        return capsule


def test_bad_input_is_refused_by_name_and_the_communicator_goes_on():
    def ones(*shape, dtype=np.float32):
        return np.ones(shape, dtype)

    frozen = ones(2, 16)
    frozen.flags.writeable = False
    fp4, codes = symheap.Format("fp4"), ones(16, dtype=np.uint8)
    with start() as communicator:

        def fused(residual=None, gamma=None, **options):
            residual = ones(2, 16) if residual is None else residual
            epilogue = symheap.Epilogue(residual, ones(16) if gamma is None else gamma, **options)
            communicator.all_reduce(ones(2, 16), epilogue=epilogue)

        for argument, call in [
            ("input", lambda: communicator.all_reduce([1.0])),
            ("input", lambda: communicator.all_reduce(OnGpu())),
            ("input", lambda: communicator.all_reduce(ones(4, dtype=np.int16))),
            ("input", lambda: communicator.all_reduce(ones(4, 3).T)),
            ("input", lambda: communicator.all_reduce(ones(8)[::2])),
            ("output", lambda: communicator.all_reduce(ones(2, 16), frozen)),
            ("input", lambda: communicator.all_reduce(frozen)),
            ("residual", lambda: fused(residual=frozen, norm_out=ones(2, 16))),
            ("output", lambda: communicator.all_reduce(ones(2, 3), ones(3, 2))),
            ("output", lambda: communicator.all_reduce(ones(4), ones(4, dtype=np.float16))),
            ("output", lambda: communicator.all_gather(ones(4), ones(5))),
            ("output", lambda: communicator.all_gather(ones(4), ones(4, dtype=np.int32))),
            ("input", lambda: communicator.reduce_scatter(ones(5), ones(4))),
            ("method", lambda: communicator.all_reduce(ones(4), method="three_shot")),
            ("stream", lambda: communicator.synchronize(0)),
            ("stream", lambda: communicator.barrier(stream="default")),
            ("shape", lambda: communicator.empty((-1, 2), np.float32)),
            ("dtype", lambda: communicator.empty(4, "quaternion")),
            ("tensor", lambda: communicator.free(ones(4))),
            ("residual", lambda: fused(residual=ones(32), norm_out=ones(2, 16))),
            ("gamma", lambda: fused(gamma=ones(8), norm_out=ones(2, 16))),
            ("gamma", lambda: fused(gamma=ones(16, dtype=np.float16), norm_out=ones(2, 16))),
            ("norm_out", lambda: fused(norm_out=frozen)),
            ("format", lambda: fused(quant_out=codes)),
            ("format", lambda: fused(quant_out=codes, format="fp4")),
            ("quant_out", lambda: fused(format=fp4)),
            ("scale_out", lambda: fused(format=fp4, quant_out=codes, scale_out=ones(4))),
            ("scale", lambda: fused(format=fp4, quant_out=codes, scale_out=ones(128), scale=0)),
            ("scale", lambda: fused(norm_out=ones(2, 16), scale="half")),
            ("epilogue", lambda: communicator.all_reduce(ones(4), epilogue=ones(4))),
            ("dtype", lambda: communicator.empty(4, object)),
            ("group_size", lambda: symheap.Format("group_fp8", group_size=7)),
        ]:
            with pytest.raises(symheap.InvalidArgumentError, match=argument) as refusal:
                call()
            assert refusal.value.argument == argument
        assert communicator.dump_state()["enqueued"] == 0
        assert not communicator.supports(ones(4, dtype=np.int16))
        assert communicator.all_reduce(frozen, ones(2, 16) * 3).sum() == 32
    for call in [communicator.barrier, lambda: communicator.supports(ones(4))]:
        with pytest.raises(symheap.ClosedError, match="communicator"):
            call()


@pytest.mark.parametrize(
    "option",
    [{"backend": "tpu"}, {"timeout": -1}, {"heap_bytes": -1}, {"rank": 3}, {"multicast": "x"}],
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(symheap.InvalidArgumentError) as refusal:
        start(**option)
    assert refusal.value.argument in option


def test_ranks_that_disagree_about_set_up_all_hear_of_it():
    store = MemoryStore()

    def body(rank):
        with pytest.raises(symheap.MismatchError, match="heap bytes"):
            start(store, rank, 2, heap_bytes=(8 + rank) << 20)
        start(store, rank, 2).close()

    on_threads(2, body)


def test_a_rank_that_skips_a_call_is_named_on_the_others():
    store, have_failed = MemoryStore(), threading.Barrier(3)

    def body(rank):
        communicator, data = start(store, rank, 3, timeout=1), integers(rank, 8)
        communicator.prepare(data)
        communicator.all_reduce(data)
        try:
            if rank != 1:
                with pytest.raises(symheap.HangError, match="rank 1") as hang:
                    communicator.all_reduce(data)
                return hang.value.verdict.kind, hang.value.verdict.culprits, hang.value.verdict.call
        finally:
            have_failed.wait(60)

    assert on_threads(3, body) == [("not_issued", [1], 1), None, ("not_issued", [1], 1)]


def test_garbage_collection_runs_no_collective():
    def body(communicator):
        tensor, part = communicator.empty(4, np.float32), communicator.split(0)
        opened = communicator.session_buffer(1024, 1).session()
        opened.__enter__()
        if communicator.rank == 0:
            del tensor, part, opened
            gc.collect()
        assert communicator.dump_state()["enqueued"] == 0
        assert communicator.all_reduce(np.ones(1, np.float32)) == 2

    job(2, body)


def test_an_epilogue_keeps_its_tensors_and_a_cycle_through_it_is_collected():
    class Layer(np.ndarray):
        pass

    for name in ["residual", "gamma", "norm_out", "quant_out", "scale_out", "scale"]:
        tensor, other = np.ones(1, np.float32).view(Layer), np.ones(1, np.float32)
        given = {"residual": other, "gamma": other, "quant_out": other, name: tensor}
        tensor.epilogue = epilogue = symheap.Epilogue(**given, format=symheap.Format("fp8"))
        alive = weakref.ref(tensor)
        del tensor, given
        gc.collect()
        assert getattr(epilogue, name) is alive() is not None
        with pytest.raises(AttributeError):
            setattr(epilogue, name, other)
        del epilogue
        gc.collect()
        assert alive() is None


def test_freed_space_is_reused_and_a_tensor_outlives_its_communicator():
    with start() as communicator:
        for _ in range(3):
            communicator.free(communicator.empty(20 << 20, np.uint8))
        tensor = communicator.empty(4, np.float32)
    del communicator
    gc.collect()
    tensor[:] = 2
    assert tensor.sum() == 8


def test_a_process_that_closes_nothing_ends_cleanly():
    program = (
        "import ranks; c = ranks.start(); t = c.empty(4, 'float32'); c.barrier(); print('done')"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, timeout=120
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"done\n", b"")
