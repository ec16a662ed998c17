"""All that the package knows of PyTorch and NumPy. It imports neither unless the caller has."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

from . import _native
from ._errors import InvalidArgumentError

# Anything that has `__dlpack__`.
Tensor: TypeAlias = Any
# A `torch.dtype`, or anything that `numpy.dtype` takes.
Dtype: TypeAlias = Any
# The lengths of the axes, or the length of the only one.
Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
# The rows for each rank: numbers, or a tensor of them.
Splits: TypeAlias = Sequence[int] | Tensor
# A `CUstream` as a number, or an object whose `cuda_stream` is one.
Stream: TypeAlias = Any


def _by_protocol(tensor: Tensor) -> object:
    # On a GPU, -1 says that the caller has ordered the streams.
    stream = None if tensor.__dlpack_device__()[0] == 1 else -1
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__(stream=stream)


def capsule(tensor: Tensor, argument: str) -> object:
    """The native module asks for one where a tensor's type has no C functions to describe it."""
    torch = sys.modules.get("torch")
    try:
        # PyTorch's own `__dlpack__` takes microseconds, and refuses parameters.
        if torch and isinstance(tensor, torch.Tensor):
            return torch.utils.dlpack.to_dlpack(tensor)
        return _by_protocol(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = f"DLPack cannot take this {type(tensor).__name__}: {error}"
        raise InvalidArgumentError(argument, reason) from None


def importer(like: Tensor | Dtype) -> Callable[[_native.Memory], Tensor]:
    """Makes tensors of the framework that a tensor or a type belongs to."""
    torch = sys.modules.get("torch")
    if torch and isinstance(like, torch.Tensor | torch.dtype):
        module = torch
    elif hasattr(like, "__array_namespace__") and not isinstance(like, type):
        module = like.__array_namespace__()
    else:
        import numpy as module  # type: ignore[no-redef]
    return lambda memory: memory.import_with(module.from_dlpack)


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, and with no other tensor that is alive."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return int(tensor.untyped_storage()._cdata)
    while getattr(tensor, "base", None) is not None:
        tensor = tensor.base
    return id(tensor)


def write_marker(kind: type) -> Callable[[tuple[Tensor, ...]], None] | None:
    """What tells autograd that tensors of this type have been written; None if it has none."""
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind, torch.Tensor):
        return None
    try:
        # `torch.autograd.graph.increment_version` without its Python frame.
        quick: Callable[[tuple[Tensor, ...]], None] = torch._C._increment_version
        quick(())
    except (AttributeError, RuntimeError, TypeError):
        return _write_nothing
    return quick


def _write_nothing(tensors: tuple[Tensor, ...]) -> None:
    """Counts as a write in every version of PyTorch, and launches no kernel."""
    for tensor in tensors:
        if not tensor.is_inference():
            tensor.detach().as_strided((0,), (1,)).zero_()


def mark_written(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if mark := write_marker(type(tensor)):
            mark((tensor,))


def type_code(dtype: Dtype) -> tuple[int, int]:
    """DLPack's code and bits for a type, as its own framework gives them."""
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(dtype, torch.dtype):
            sample = torch.empty(1, dtype=dtype, device="cpu")
        else:
            import numpy

            sample = numpy.empty(1, dtype)
    except (ImportError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise InvalidArgumentError("dtype", f"{dtype!r} is not a tensor's type: {error}") from None
    try:
        return _native.describe(sample)[1]
    except InvalidArgumentError:
        raise InvalidArgumentError("dtype", f"DLPack has no code for {dtype}") from None


def current_device() -> int | None:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def stream_query() -> Callable[[int], int] | None:
    """A function from a device to its current `CUstream`; None until PyTorch has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    # The public way builds an object on every call, which takes microseconds.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda device: torch.cuda.current_stream(device).cuda_stream)
