"""Which tensors a call marks as written. under_torchrun.py checks what PyTorch makes of that."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from ranks import refused, start

import symheap


@pytest.fixture
def tensor(monkeypatch):
    """Makes tensors of a stand-in for PyTorch, which count the writes that they hear of."""

    class Tensor(np.ndarray):
        version = 0

        def untyped_storage(self):
            return SimpleNamespace(_cdata=id(self.base))

    def increment_version(tensors):
        for own in tensors:
            own.version += 1

    torch = SimpleNamespace(
        Tensor=Tensor,
        dtype=type("dtype", (), {}),
        from_dlpack=lambda memory: np.from_dlpack(memory).view(Tensor),
        utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=np.ndarray.__dlpack__)),
        _C=SimpleNamespace(_increment_version=increment_version),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return lambda like=None: (np.ones(16, np.float32) if like is None else like).view(Tensor)


def written(**tensors):
    return {name for name, tensor in tensors.items() if tensor.version > 0}


def test_a_call_marks_its_output_and_not_its_input(tensor):
    with start() as world:
        for call in [world.all_reduce, world.all_gather, world.reduce_scatter]:
            input, output = tensor(), tensor()
            call(input, output)
            assert written(input=input, output=output) == {"output"}
        world.supports(input)
        world.prepare(input)
        with refused("input"):
            world.reduce_scatter(output[:8], input)
        assert input.version == 0
        assert world.all_reduce(input).version == 1


@pytest.mark.parametrize("has_output", [False, True])
def test_an_epilogue_marks_all_its_outputs(tensor, has_output):
    outputs = {"norm_out", "quant_out", "scale_out"}
    given = {name: tensor() for name in {"residual", "gamma", *outputs}}
    input, output = tensor(), tensor()
    with start() as world:
        epilogue = symheap.Epilogue(**given, format=symheap.Format("group_fp8", group_size=16))
        world.all_reduce(input, output if has_output else None, epilogue=epilogue)
    sum_goes_to = "output" if has_output else "residual"
    assert written(input=input, output=output, **given) == {sum_goes_to, *outputs}


def test_memory_that_others_will_write_is_marked_when_it_is_given_up(tensor):
    with start() as world:
        freed = tensor(world.empty(4, np.float32))
        world.free(freed)
        with world.session_buffer(1024, 3).session() as session:
            staged, in_place = tensor(), tensor(*session.scatter_inputs([16], np.float32))
            summed, _ = session.reduce_scatter_batch([in_place, staged]).wait()
            gathered = session.all_gather(staged).wait()
            results = {"summed": summed, "gathered": gathered}
            assert written(staged=staged, in_place=in_place, **results) == {"in_place"}
        assert written(freed=freed, staged=staged, **results) == {"freed", *results}
