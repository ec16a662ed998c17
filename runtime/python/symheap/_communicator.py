"""The collectives."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._errors import ClosedError, InvalidArgumentError, UnsupportedError
from ._frameworks import Dtype, Stream, Tensor, importer, type_code
from ._native import Epilogue
from ._session import SessionBuffer


@dataclass(frozen=True)
class Support:
    """True if a call would work. `detail` is then its plan, and otherwise the reason."""

    is_supported: bool
    detail: str

    def __bool__(self) -> bool:
        return self.is_supported


class Communicator(_native.Collectives):
    """Runs collectives over some ranks, which must all make the same calls in the same order.

    On a GPU a call only queues work, on PyTorch's current stream unless `stream` names another
    that stays alive, and can be captured in a graph. A hang is raised by `synchronize`, `check` or
    a later call. On the simulator a call has ended when it returns. Tensors must be contiguous.

    Garbage collection frees nothing that peers use; `close` does.
    """

    def __init__(self, native: _native.Communicator) -> None:
        """Use `symheap.init` or `split`."""
        self._native = native
        self._children: list[Communicator] = []
        #: This rank's number here; the members' numbers in the whole job; "hardware", "emulated"
        #: or "unavailable".
        self.rank, self.members, self.multicast = native.place()
        self.world_size = len(self.members)
        self.backend = "sim" if native.job.device is None else "cuda"

    def split(self, color: int) -> Communicator:
        """A communicator over the members that pass the same `color`. Collective."""
        self._children.append(Communicator(self._native.split(color)))
        return self._children[-1]

    def empty(self, shape: int | Sequence[int], dtype: Dtype) -> Tensor:
        """A symmetric tensor, of the framework that `dtype` belongs to. Collective.

        Collectives use it without a copy, so all ranks must pass the same part of it.
        """
        lengths = [shape] if isinstance(shape, int) else list(shape)
        return importer(dtype)(self._native.empty(lengths, type_code(dtype)))

    def free(self, tensor: Tensor) -> None:
        """Returns a tensor from `empty` to the heap. Collective. Its values are undefined then."""
        self._native.free(tensor)

    def supports(
        self,
        input: Tensor,
        output: Tensor | None = None,
        *,
        epilogue: Epilogue | None = None,
        method: str = "auto",
        fp32_acc: bool = True,
    ) -> Support:
        """Whether that all-reduce would work. Local, and the same on all members."""
        try:
            return Support(True, self._native.plan((input, output, epilogue, method, fp32_acc)))
        except ClosedError:
            raise
        except (InvalidArgumentError, UnsupportedError) as error:
            return Support(False, str(error))

    def prepare(
        self,
        input: Tensor,
        output: Tensor | None = None,
        *,
        epilogue: Epilogue | None = None,
        method: str = "auto",
        fp32_acc: bool = True,
    ) -> None:
        """Compiles that all-reduce's kernel, which its first use would otherwise. Collective."""
        self._native.prepare((input, output, epilogue, method, fp32_acc))

    def prepare_collectives(self, dtypes: Iterable[Dtype] = ()) -> None:
        """The same for the barrier, all-gather, and reduce-scatter of `dtypes`."""
        self._native.prepare_collectives([type_code(dtype) for dtype in dtypes])

    def session_bytes(self, slice_bytes: Iterable[int]) -> int:
        """The room for gathers whose inputs, and reduce-scatters whose outputs, are this large."""
        return _native.session_bytes(self.world_size, list(slice_bytes))

    def session_buffer(
        self, max_bytes: int, max_calls: int, *, overlap_from: int | None = None
    ) -> SessionBuffer:
        """Memory for sessions. Collective. Calls from `overlap_from` bytes overlap compute."""
        native = _native.SessionBuffer(self._native, max_bytes, max_calls, overlap_from)
        return SessionBuffer(native, self.world_size)

    def synchronize(self, stream: Stream | None = None) -> None:
        """Waits for the stream, and raises `HangError` if a call gave up."""
        self._native.synchronize(stream)

    def check(self) -> None:
        """Raises the failure that has ended this communicator, if any. It does not wait."""
        self._native.check()

    def dump_state(self) -> dict[str, Any]:
        """This rank's flight recorder. Another thread may call it during a hang."""
        state: dict[str, Any] = json.loads(self._native.dump_state())
        return state

    def abort(self) -> None:
        """Makes this rank's kernels stop waiting, and fails all further calls. Local."""
        self._native.abort()

    def close(self) -> None:
        """Frees the workspace; for the communicator from `init`, ends the whole job. Collective.

        While any rank has a tensor in the heap, the heap stays mapped until the process ends.
        """
        if self._native.is_world:
            self._forget()
            self._native.job.close()
        else:
            self._native.close(True)

    def _forget(self) -> None:
        self._native.close(False)
        for child in self._children:
            child._forget()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception the other ranks may never come, so it waits for none."""
        if kind is None:
            self.close()
            return
        self._forget()
        if self._native.is_world:
            self._native.job.abandon()
