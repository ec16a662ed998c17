"""From the tensors and reductions that torch.distributed allows to those that kernels take."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidArgumentError, UnsupportedError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# By number, since PyTorch's enumerations are slow to hash and to compare.
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value
_NAMES = {
    ReduceOp.SUM.value: "sum",
    _PREMUL_SUM: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.AVG.value: "avg",
}
# As in PyTorch, True + True is True.
_NAMES_FOR_BOOL = {"sum": "max", "prod": "min", "min": "min", "max": "max"}


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can use it, and otherwise a contiguous copy."""
    if tensor.layout is not torch.strided:
        raise UnsupportedError(f"the back end takes no tensors of the layout {tensor.layout}")
    if type(tensor) in _PLAIN_TYPES and tensor.is_contiguous():
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def write(tensor: Tensor, values: Tensor) -> None:
    """Autograd does not hear of it, since programs count on that under NCCL."""
    if values is not tensor:
        tensor.data.copy_(values.view(tensor.shape))


@contextmanager
def written(tensor: Tensor) -> Iterator[Tensor]:
    """A dense tensor whose values `tensor` has afterwards."""
    values = dense(tensor)
    yield values
    write(tensor, values)


def flat(tensor: Tensor) -> Tensor:
    """Of a dense tensor. `view` would keep an odd stride on a lone element."""
    return tensor.as_strided((tensor.numel(),), (1,))


def raw(tensor: Tensor) -> Tensor:
    """A dense tensor's bytes, since DLPack has no code for some types."""
    return flat(tensor).view(torch.uint8)


def numbers(tensor: Tensor) -> Tensor:
    """A dense tensor, in a type that kernels reduce."""
    dtype = tensor.dtype
    if dtype is torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor) if dtype.is_complex else tensor


def terms(tensor: Tensor, op: ReduceOp) -> tuple[Tensor, str]:
    """What a dense tensor contributes to `op`, and the reduction that combines such terms."""
    kind, dtype = op.op.value, tensor.dtype
    name = _NAMES.get(kind)
    if dtype is torch.bool:
        name = _NAMES_FOR_BOOL.get(name or "")
    if name is None or dtype.is_complex and name not in ("sum", "avg"):
        raise UnsupportedError(f"the back end has no {op.op.name} of {dtype}")
    if kind == _PREMUL_SUM:
        # Only newer releases have the attribute `factor`.
        tensor = tensor.detach().clone().mul_(_as_scalar(op.__getstate__()[1]))
    return numbers(tensor), name


def _as_scalar(factor: float | Tensor) -> float | Tensor:
    return factor.reshape(()) if isinstance(factor, Tensor) else factor


def check_type(tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype is not like.dtype:
        raise InvalidArgumentError("tensors", f"some are {tensor.dtype}, and some {like.dtype}")


def check_size(tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise InvalidArgumentError("tensors", f"one has {tensor.numel()} elements, and not {count}")
