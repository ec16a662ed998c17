"""`torch.ops.symheap`, and a communicator's calls under `torch.compile(fullgraph=True)`.

COMPILER names the compiler's back end. By default it is Inductor only on a GPU, since it is slow.
"""

import os
from functools import partial
from unittest import SkipTest

import torch
import torch.distributed as dist

import symheap
import symheap.pytorch

from .rank import DEVICE, RANK, RANKS, assert_equal, of_all, raises, values, zeros

COMPILER = os.environ.get("COMPILER", "inductor" if DEVICE == "cuda" else "aot_eager")
compiled = partial(torch.compile, fullgraph=True, backend=COMPILER)
ops = torch.ops.symheap


def check_calls_compile_and_their_writes_are_seen():
    world, rows = symheap.pytorch.communicator(), [1] * RANKS

    @compiled
    def calls(data, counts):
        total = world.all_reduce(data * 2)
        gathered = world.all_gather(data, data.new_empty(RANKS, *data.shape))
        own = world.reduce_scatter(data, torch.empty_like(data[0]))
        on_root = world.reduce(data, torch.zeros_like(data), 1)
        swapped = world.all_to_all(
            data, torch.empty_like(data), input_splits=rows, output_splits=counts
        )
        world.broadcast(data, 2)
        return total + 1, gathered, own, on_root, swapped

    # The second size makes the graph dynamic.
    for width in [4, 6]:
        data, terms = values(RANK, RANKS, width), of_all(RANKS, width)
        total = terms.sum(0)
        expected = (total * 2 + 1, terms, total[RANK], total * (RANK == 1) + 0, terms[:, RANK])
        assert_equal(calls(data, torch.tensor(rows, device=DEVICE)), expected)
        assert_equal(data, terms[2])


def check_an_epilogue_has_the_bits_that_it_has_eagerly():
    world, fp8 = symheap.pytorch.communicator(), symheap.Format("fp8")

    def block(data, residual, gamma, scale):
        codes = torch.empty_like(data, dtype=torch.uint8)
        outputs = {"norm_out": data, "format": fp8, "quant_out": codes}
        epilogue = symheap.Epilogue(residual, gamma, **outputs, scale=scale, weight_bias=1.0)
        world.all_reduce(data, epilogue=epilogue)
        return data, residual, codes

    for scale in [0.5, zeros(1) + 0.25]:
        eager, found = (
            run(values(RANK, 2, 16), values(7, 2, 16), values(8, 16), scale)
            for run in [block, compiled(block)]
        )
        assert_equal(eager[1], of_all(2, 16).sum(0) + values(7, 2, 16))
        assert_equal(found, eager)


def check_the_other_fusions_have_the_bits_that_they_have_eagerly():
    world = symheap.pytorch.communicator()

    def block(expert_out, row_of, weights, residual, gamma):
        data = torch.empty_like(residual)
        options = {"norm_out": data, "sharded_residual": True}
        experts = symheap.Experts(expert_out, row_of, weights)
        world.all_reduce(
            data, epilogue=symheap.Epilogue(residual, gamma, **options, experts=experts)
        )
        world.all_reduce(data, epilogue=symheap.Epilogue(None, gamma, norm_out=data))
        return data, residual

    row_of = torch.tensor([[1], [0]], dtype=torch.int32, device=DEVICE)
    eager, found = (
        run(values(RANK, 2, 16), row_of, zeros(2, 1) + 1, zeros(2, 16), values(8, 16))
        for run in [block, compiled(block)]
    )
    own = list(world.own_tokens(2))
    assert_equal(eager[1][own], of_all(2, 16).sum(0).flip(0)[own])
    assert_equal(found, eager)


def check_an_epilogue_from_compiled_code_works_outside_it():
    data, residual = values(RANK, 2, 16), values(7, 2, 16)
    make = compiled(lambda: symheap.Epilogue(residual, data[0] * 0 + 1, norm_out=data))
    symheap.pytorch.communicator().all_reduce(data, epilogue=make())
    assert_equal(residual, of_all(2, 16).sum(0) + values(7, 2, 16))


def check_gradients():
    name = symheap.pytorch.communicator().name

    def loss(data, weights):
        gathered = ops.all_gather(ops.all_reduce(data, name), name)
        return (ops.reduce_scatter(gathered * weights, name) * weights[:2]).sum()

    # The sum of all ranks' losses, in one process.
    inputs, weights = of_all(2, 4).requires_grad_(), of_all(2 * RANKS, 4)
    scattered = (inputs.sum(0).repeat(RANKS, 1) * weights).sum(0).view(RANKS, 2, 4)
    (scattered * weights[:, :2]).sum().backward()
    for run in [loss, compiled(loss)]:
        data = values(RANK, 2, 4).requires_grad_()
        run(data, weights[RANK]).backward()
        assert_equal(data.grad, inputs.grad[RANK])

    (gradient,) = torch.autograd.grad(ops.all_reduce(data, name, "avg"), data, values(RANK, 2, 4))
    assert_equal(gradient, of_all(2, 4).sum(0) / RANKS)
    with raises("UnsupportedError", "not for prod"):
        ops.all_reduce(data, name, "prod").sum().backward()
    with raises("InvalidArgumentError", "not a multiple of 3"):
        ops.reduce_scatter(data, name)
    with raises("ClosedError", "has the name 'nobody'"):
        ops.all_reduce(data, "nobody")


def check_torch_distributed_compiles():
    @compiled
    def step(data):
        dist.all_reduce(data)
        return data + 1

    assert_equal(step(values(RANK, 9)), of_all(9).sum(0) + 1)


def check_a_compiled_graph_is_replayed():
    if DEVICE != "cuda":
        raise SkipTest("for want of a GPU")
    world = symheap.pytorch.communicator()
    step = compiled(lambda data: world.all_reduce(data + 1) * 2, mode="reduce-overhead")
    for offset in range(5):
        assert_equal(step(values(RANK, 9) + offset), (of_all(9) + offset + 1).sum(0) * 2)
