"""Sessions: gathers and reduce-scatters whose results stay where they arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from . import _native
from ._errors import Error, InvalidArgumentError
from ._frameworks import Dtype, Stream, Tensor, importer, type_code

Value = TypeVar("Value")


class Pending(Generic[Value]):
    """A result that may still be on its way."""

    def __init__(self, wait: Callable[[], Value]) -> None:
        self._wait = wait

    def wait(self) -> Value:
        """Makes the session's stream wait, and gives the result. Once, and in any order.

        Its values are undefined after the session has ended.
        """
        return self._wait()


class Session:
    """Each tensor takes the next region of the buffer. All members must make the same calls."""

    def __init__(self, native: _native.SessionBuffer, number: int, ranks: int) -> None:
        """Use `SessionBuffer.session`."""
        self._native, self._number, self._ranks = native, number, ranks
        # A framework would reuse their memory without waiting for the buffer's own stream.
        self._inputs: list[object] = []

    def gather_inputs(self, shapes: Sequence[Sequence[int]], dtype: Dtype) -> list[Tensor]:
        """Tensors that the next gathers, in this order, take without a copy."""
        return self._places(False, shapes, dtype)

    def scatter_inputs(self, shapes: Sequence[Sequence[int]], dtype: Dtype) -> list[Tensor]:
        """The same for the next reduce-scatters."""
        return self._places(True, shapes, dtype)

    def all_gather(self, input: Tensor) -> Pending[Tensor]:
        """Every member's `input`, as [world_size, ...]."""
        batch = self.all_gather_batch([input])
        return Pending(lambda: batch.wait()[0])

    def all_gather_batch(self, inputs: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """The same for tensors of any types, as one call."""
        return self._queue(self._native.all_gather, inputs, lambda shape: [self._ranks, *shape])

    def reduce_scatter(self, input: Tensor) -> Pending[Tensor]:
        """This rank's slice, along the first axis, of the sum of every member's `input`."""
        batch = self.reduce_scatter_batch([input])
        return Pending(lambda: batch.wait()[0])

    def reduce_scatter_batch(self, inputs: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """The same for tensors of one type, as one call."""
        return self._queue(self._native.reduce_scatter, inputs, self._own_slice)

    def _own_slice(self, shape: list[int]) -> list[int]:
        if not shape or shape[0] % self._ranks != 0:
            reason = f"the first axis of {shape} is not a multiple of {self._ranks}"
            raise InvalidArgumentError("input", reason)
        return [shape[0] // self._ranks, *shape[1:]]

    def _places(
        self, is_scatter: bool, shapes: Sequence[Sequence[int]], dtype: Dtype
    ) -> list[Tensor]:
        lengths = [list(shape) for shape in shapes]
        places = self._native.inputs(self._number, is_scatter, lengths, type_code(dtype))
        return list(map(importer(dtype), places))

    def _queue(
        self,
        call: Callable[[int, list[object]], _native.Pending],
        inputs: Sequence[Tensor],
        result_shape: Callable[[list[int]], list[int]],
    ) -> Pending[list[Tensor]]:
        layouts = [(result_shape(shape), code) for shape, code in map(_native.describe, inputs)]
        importers = [importer(tensor) for tensor in inputs]
        pending = call(self._number, list(inputs))
        self._inputs += inputs

        def wait() -> list[Tensor]:
            places = self._native.wait(pending, layouts)
            return [convert(place) for convert, place in zip(importers, places, strict=True)]

        return Pending(wait)

    def _end(self) -> None:
        self._native.end(self._number)
        self._inputs.clear()


class SessionBuffer:
    """Symmetric memory in which sessions run, one after another."""

    def __init__(self, native: _native.SessionBuffer, ranks: int) -> None:
        """Use `Communicator.session_buffer`."""
        self._native, self._ranks = native, ranks

    @contextmanager
    def session(self, stream: Stream | None = None) -> Iterator[Session]:
        """Leaving the block queues a barrier, after which the next session may reuse the memory."""
        session = Session(self._native, self._native.open(stream), self._ranks)
        try:
            yield session
        except GeneratorExit:
            # The block was never left, and this is garbage collection.
            raise
        except BaseException:
            with suppress(Error):
                session._end()
            raise
        session._end()

    def close(self) -> None:
        """Returns the memory to the heap. Collective."""
        self._native.close()
