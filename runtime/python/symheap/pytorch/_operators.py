"""`torch.ops.symheap`. Each operator takes the `name` of a communicator."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import _tracing
from .._epilogue import Epilogue, Experts, Format
from .._errors import InvalidArgumentError, UnsupportedError
from .._tracing import communicator_named

Function = TypeVar("Function", bound=Callable[..., object])

_LIBRARY = torch.library.Library("symheap", "DEF")
_OPERANDS = "Tensor input, Tensor(a!) output, str communicator"
_ALL_REDUCE = f"{_OPERANDS}, str op, str method, bool fp32_acc, bool pdl, bool complete_late"


def _returns_nothing(*_: object) -> None:
    """The fake of an operator that only writes to its arguments."""


def _operator(
    schema: str, fake: Callable[..., object] = _returns_nothing
) -> Callable[[Function], Function]:
    """Defines the function's namesake. `custom_op` would import the compiler at the first call."""

    def define(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(name + schema, tags=[torch.Tag.needs_fixed_stride_order])
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, fake, "Meta")
        return function

    return define


@_operator(f"({_ALL_REDUCE}) -> ()")
def all_reduce_into(
    input: Tensor, output: Tensor, communicator: str, op: str, method: str, *flags: bool
) -> None:
    calls = communicator_named(communicator)._calls
    calls.all_reduce(input, output, op, None, None, method, *flags)


@_operator(
    f"({_ALL_REDUCE}, Tensor? residual, Tensor gamma, Tensor(b!)? norm_out, Tensor(c!)? quant_out, "
    "Tensor(d!)? scale_out, float eps, float weight_bias, float? scale, Tensor? scale_in_memory, "
    "bool sharded_residual, Tensor(e!)? finalized, Tensor? expert_out, Tensor? row_of, "
    "Tensor? expert_weight, Tensor? shared_out, "
    "str? format=None, int group_size=128, str scale_layout='128x4') -> ()"
)
def fused_all_reduce_into(
    input: Tensor,
    output: Tensor,
    communicator: str,
    op: str,
    method: str,
    fp32_acc: bool,
    pdl: bool,
    complete_late: bool,
    residual: Tensor | None,
    gamma: Tensor,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    eps: float,
    weight_bias: float,
    scale: float | None,
    scale_in_memory: Tensor | None,
    sharded_residual: bool,
    finalized: Tensor | None,
    expert_out: Tensor | None,
    row_of: Tensor | None,
    expert_weight: Tensor | None,
    shared_out: Tensor | None,
    format: str | None = None,
    group_size: int = 128,
    scale_layout: str = "128x4",
) -> None:
    """A MoE finalize writes its input, so that is given once more, as `finalized`."""
    experts = None
    if finalized is not None:
        input, experts = finalized, Experts(expert_out, row_of, expert_weight, shared_out)
    epilogue = Epilogue(
        residual,
        gamma,
        norm_out=norm_out,
        format=Format(format, group_size=group_size, scale_layout=scale_layout) if format else None,
        quant_out=quant_out,
        scale_out=scale_out,
        scale=scale if scale_in_memory is None else scale_in_memory,
        eps=eps,
        weight_bias=weight_bias,
        sharded_residual=sharded_residual,
        experts=experts,
    )
    calls = communicator_named(communicator)._calls
    calls.all_reduce(input, output, op, None, epilogue, method, fp32_acc, pdl, complete_late)


@_operator(f"({_OPERANDS}) -> ()")
def all_gather_into(input: Tensor, output: Tensor, communicator: str) -> None:
    communicator_named(communicator)._calls.all_gather(input, output)


@_operator(f"({_OPERANDS}, str op) -> ()")
def reduce_scatter_into(input: Tensor, output: Tensor, communicator: str, op: str) -> None:
    communicator_named(communicator)._calls.reduce_scatter(input, output, op)


@_operator(f"({_OPERANDS}, int root, str op) -> ()")
def reduce_into(input: Tensor, output: Tensor, communicator: str, root: int, op: str) -> None:
    communicator_named(communicator)._calls.reduce(input, output, root, op)


@_operator("(Tensor(a!) tensor, str communicator, int root) -> ()")
def broadcast_(tensor: Tensor, communicator: str, root: int) -> None:
    communicator_named(communicator)._calls.broadcast(tensor, root)


@_operator(
    f"({_OPERANDS}, SymInt[]? input_splits, SymInt[]? output_splits, "
    "Tensor? input_splits_in_memory, Tensor? output_splits_in_memory) -> ()"
)
def all_to_all_into(
    input: Tensor,
    output: Tensor,
    communicator: str,
    input_splits: Sequence[int] | None,
    output_splits: Sequence[int] | None,
    input_splits_in_memory: Tensor | None,
    output_splits_in_memory: Tensor | None,
) -> None:
    communicator_named(communicator)._calls.all_to_all(
        input,
        output,
        input_splits if input_splits_in_memory is None else input_splits_in_memory,
        output_splits if output_splits_in_memory is None else output_splits_in_memory,
    )


def _reduced_like(input: Tensor, *_: str) -> Tensor:
    return input.new_empty(input.shape)


def _gathered_like(input: Tensor, communicator: str) -> Tensor:
    ranks = communicator_named(communicator).world_size
    if input.dim() == 0:
        raise InvalidArgumentError("input", "it has no first axis")
    return input.new_empty((input.shape[0] * ranks, *input.shape[1:]))


def _scattered_like(input: Tensor, communicator: str, *_: str) -> Tensor:
    ranks = communicator_named(communicator).world_size
    if input.dim() == 0 or input.shape[0] % ranks != 0:
        reason = f"the first axis of {list(input.shape)} is not a multiple of {ranks}"
        raise InvalidArgumentError("input", reason)
    return input.new_empty((input.shape[0] // ranks, *input.shape[1:]))


@_operator("(Tensor input, str communicator, str op='sum') -> Tensor", _reduced_like)
def all_reduce(input: Tensor, communicator: str, op: str = "sum") -> Tensor:
    calls = communicator_named(communicator)._calls
    return calls.all_reduce(input.contiguous(), _reduced_like(input), op)


@_operator("(Tensor input, str communicator) -> Tensor", _gathered_like)
def all_gather(input: Tensor, communicator: str) -> Tensor:
    output = _gathered_like(input, communicator)
    all_gather_into(input.contiguous(), output, communicator)
    return output


@_operator("(Tensor input, str communicator, str op='sum') -> Tensor", _scattered_like)
def reduce_scatter(input: Tensor, communicator: str, op: str = "sum") -> Tensor:
    output = _scattered_like(input, communicator)
    reduce_scatter_into(input.contiguous(), output, communicator, op)
    return output


def _differentiate(name: str, transpose: str) -> None:
    """The gradient of each of these linear maps is another of them, applied to the output's."""

    def keep(ctx: FunctionCtx, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.communicator, ctx.op = (*inputs[1:], "sum")[:2]

    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.op not in ("sum", "avg"):
            raise UnsupportedError(f"{name} has a gradient for sum and avg, but not for {ctx.op}")
        gradient = getattr(torch.ops.symheap, transpose)(gradient, ctx.communicator)
        if ctx.op == "avg":
            gradient = gradient / communicator_named(ctx.communicator).world_size
        return (gradient, *(None for _ in ctx.needs_input_grad[1:]))

    torch.library.register_autograd(f"symheap::{name}", backward, setup_context=keep, lib=_LIBRARY)


_differentiate("all_reduce", transpose="all_reduce")
_differentiate("all_gather", transpose="reduce_scatter")
_differentiate("reduce_scatter", transpose="all_gather")
_tracing.operators, _tracing.is_on = torch.ops.symheap, torch.compiler.is_compiling
