"""What a communicator's calls become while PyTorch compiles them: `torch.ops.symheap`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ._errors import ClosedError, InvalidArgumentError
from ._frameworks import Splits, Stream, Tensor

if TYPE_CHECKING:
    from ._communicator import Communicator
    from ._epilogue import Epilogue

#: Both are replaced when the operators are defined. Until then `bool()` says no, and quickly.
is_on: Callable[[], bool] = bool
operators: Any = None

_communicators: WeakValueDictionary[str, Communicator] = WeakValueDictionary()
_numbers = itertools.count()


def enrol(communicator: Communicator, size: int) -> str:
    """Gives it a name. That holds its size, on which the shapes in a cached graph depend."""
    name = f"{next(_numbers)}/{size}"
    _communicators[name] = communicator
    return name


def communicator_named(name: str) -> Communicator:
    if (communicator := _communicators.get(name)) is None:
        raise ClosedError("communicator", f"none that is open has the name {name!r}")
    return communicator


class Calls:
    """Stands in for `_native.Collectives`."""

    def __init__(self, communicator: str) -> None:
        self._communicator = communicator

    def _on(self, stream: Stream | None) -> str:
        if stream is not None:
            raise InvalidArgumentError("stream", "compiled code runs on the current one")
        return self._communicator

    def all_reduce(
        self,
        input: Tensor,
        output: Tensor | None,
        op: str,
        stream: Stream | None,
        epilogue: Epilogue | None,
        method: str,
        fp32_acc: bool,
        pdl: bool,
        complete_late: bool,
    ) -> Tensor:
        if output is None:
            output = input if epilogue is None or epilogue.residual is None else epilogue.residual
        plain = (input, output, self._on(stream), op, method, fp32_acc, pdl, complete_late)
        if epilogue is None:
            operators.all_reduce_into(*plain)
            return output
        scale, format = epilogue.scale, epilogue.format
        is_in_memory = hasattr(scale, "shape")
        operators.fused_all_reduce_into(
            *plain,
            epilogue.residual,
            epilogue.gamma,
            epilogue.norm_out,
            epilogue.quant_out,
            epilogue.scale_out,
            epilogue.eps,
            epilogue.weight_bias,
            None if is_in_memory else scale,
            scale if is_in_memory else None,
            epilogue.sharded_residual,
            None if epilogue.experts is None else input,
            *(epilogue.experts or (None,) * 4),
            *(() if format is None else format._arguments),
        )
        return output

    def all_gather(self, input: Tensor, output: Tensor, stream: Stream | None) -> None:
        operators.all_gather_into(input, output, self._on(stream))

    def reduce_scatter(self, input: Tensor, output: Tensor, op: str, stream: Stream | None) -> None:
        operators.reduce_scatter_into(input, output, self._on(stream), op)

    def reduce(
        self, input: Tensor, output: Tensor, root: int, op: str, stream: Stream | None
    ) -> None:
        operators.reduce_into(input, output, self._on(stream), root, op)

    def broadcast(self, tensor: Tensor, root: int, stream: Stream | None) -> None:
        operators.broadcast_(tensor, self._on(stream), root)

    def all_to_all(
        self,
        input: Tensor,
        output: Tensor,
        input_splits: Splits | None,
        output_splits: Splits | None,
        stream: Stream | None,
    ) -> None:
        both = (input_splits, output_splits)
        numbers = [None if hasattr(splits, "shape") else splits for splits in both]
        tensors = [splits if hasattr(splits, "shape") else None for splits in both]
        operators.all_to_all_into(input, output, self._on(stream), *numbers, *tensors)
