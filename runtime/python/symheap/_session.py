"""Sessions: gathers and reduce-scatters whose results stay where they arrive."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Generic, TypeVar

from . import _native
from ._arguments import listed
from ._errors import Error, InvalidArgumentError
from ._frameworks import Dtype, Shape, Stream, Tensor, importer, mark_written, type_code
from ._garbage import is_collecting, watch_collector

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
        self._inputs: list[Tensor] = []
        # The next session overwrites them, which autograd must hear of.
        self._handed_out: list[Tensor] = []

    def gather_inputs(self, shapes: Iterable[Shape], dtype: Dtype) -> list[Tensor]:
        """Tensors that the next gathers, in this order, take without a copy."""
        return self._places(False, shapes, dtype)

    def scatter_inputs(self, shapes: Iterable[Shape], dtype: Dtype) -> list[Tensor]:
        """The same for the next reduce-scatters."""
        return self._places(True, shapes, dtype)

    def all_gather(self, input: Tensor) -> Pending[Tensor]:
        """Every member's `input`, as [world_size, ...]."""
        batch = self.all_gather_batch([input])
        return Pending(lambda: batch.wait()[0])

    def all_gather_batch(self, inputs: Iterable[Tensor]) -> Pending[list[Tensor]]:
        """The same for tensors of any types, as one call."""
        return self._queue(self._native.all_gather, inputs, lambda shape: [self._ranks, *shape])

    def reduce_scatter(self, input: Tensor) -> Pending[Tensor]:
        """This rank's slice, along the first axis, of the sum of every member's `input`."""
        batch = self.reduce_scatter_batch([input])
        return Pending(lambda: batch.wait()[0])

    def reduce_scatter_batch(self, inputs: Iterable[Tensor]) -> Pending[list[Tensor]]:
        """The same for tensors of one type, as one call."""
        return self._queue(self._native.reduce_scatter, inputs, self._own_slice)

    def _own_slice(self, shape: list[int]) -> list[int]:
        if not shape or shape[0] % self._ranks != 0:
            reason = f"the first axis of {shape} is not a multiple of {self._ranks}"
            raise InvalidArgumentError("input", reason)
        return [shape[0] // self._ranks, *shape[1:]]

    def _places(self, is_scatter: bool, shapes: Iterable[Shape], dtype: Dtype) -> list[Tensor]:
        shapes = listed(shapes, "shapes")
        places = self._native.inputs(self._number, is_scatter, shapes, type_code(dtype))
        return self._hand_out(map(importer(dtype), places))

    def _hand_out(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        self._handed_out += tensors
        return tensors

    def _queue(
        self,
        call: Callable[[int, list[object]], _native.Pending],
        inputs: Iterable[Tensor],
        result_shape: Callable[[list[int]], list[int]],
    ) -> Pending[list[Tensor]]:
        inputs = listed(inputs, "inputs")
        layouts = [(result_shape(shape), code) for shape, code in map(_native.describe, inputs)]
        importers = [importer(tensor) for tensor in inputs]
        pending = call(self._number, inputs)
        self._inputs += inputs

        def wait() -> list[Tensor]:
            places = self._native.wait(pending, layouts)
            pairs = zip(importers, places, strict=True)
            return self._hand_out(convert(place) for convert, place in pairs)

        return Pending(wait)

    def _end(self, *, settles: bool) -> None:
        try:
            self._native.end(self._number, settles)
        finally:
            mark_written(self._handed_out)
            self._handed_out.clear()
            self._inputs.clear()


class SessionBuffer:
    """Symmetric memory in which sessions run, one after another."""

    def __init__(self, native: _native.SessionBuffer, ranks: int) -> None:
        """Use `Communicator.session_buffer`."""
        self._native, self._ranks = native, ranks
        self._open: Session | None = None
        # Whether garbage collection has left the block of that session.
        self._is_end_due = False
        watch_collector()

    def session(self, stream: Stream | None = None) -> AbstractContextManager[Session]:
        """Leaving the block queues a barrier, after which the next session may reuse the memory."""
        return _Block(self, stream)

    def close(self) -> None:
        """Returns the memory to the heap. Collective."""
        self._end_collected()
        self._native.close()

    def _begin(self, stream: Stream | None) -> Session:
        self._end_collected()
        self._open = Session(self._native, self._native.open(stream), self._ranks)
        return self._open

    def _end(self, *, settles: bool) -> None:
        session, self._open, self._is_end_due = self._open, None, False
        if session is not None:
            session._end(settles=settles)

    def _end_collected(self) -> None:
        """Ends a session whose generator has become garbage, at the same point on all ranks."""
        if self._open is not None and not self._is_end_due:
            gc.collect()
        if self._is_end_due:
            self._end(settles=True)


class _Block:
    """Not a generator's context manager, which could not tell a `break` from its own collection."""

    def __init__(self, buffer: SessionBuffer, stream: Stream | None) -> None:
        self._buffer, self._stream = buffer, stream

    def __enter__(self) -> Session:
        return self._buffer._begin(self._stream)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if is_collecting():
            self._buffer._is_end_due = True
        elif kind is None:
            self._buffer._end(settles=True)
        else:
            # The other ranks may never come.
            with suppress(Error):
                self._buffer._end(settles=False)
