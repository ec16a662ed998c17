"""What torch.distributed's calls return."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error
from ._batches import held, start_held
from ._lanes import Progress

#: PyTorch 2.6's C++ drops the Python half of a `Work`, and then waits for ever on the other.
_IS_DROPPED_BY_PYTORCH = torch.__version__ < (2, 7)
_kept: set["Work"] = set()


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch says "no timeout" with zero, or with less."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


class Work(dist.Work):
    """Some calls, and the tensors that they write.

    As under NCCL, `wait` holds up a GPU's host only for a barrier, or if it is given a timeout.
    """

    def __init__(
        self, parts: Sequence[Progress], results: list[Tensor], *, is_barrier: bool = False
    ) -> None:
        super().__init__()
        self._parts, self._results, self._is_barrier = parts, results, is_barrier

    def keep_until_waited_for(self) -> None:
        if _IS_DROPPED_BY_PYTORCH:
            _kept.add(self)

    def _needed_parts(self) -> Sequence[Progress]:
        """Before they join in, the other ranks may need the sends and receives that are held."""
        if held:
            start_held()
        return self._parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        _kept.discard(self)
        for part in self._needed_parts():
            if (seconds := seconds_of(timeout)) or self._is_barrier:
                part.block(seconds)
            part.join()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        for part in self._needed_parts():
            part.join()

    def is_completed(self) -> bool:
        """Also true if it has failed, which `wait` then raises."""
        try:
            return all(part.has_ended() for part in self._needed_parts())
        except Error:
            return True

    def exception(self) -> Error | None:
        try:
            for part in self._parts:
                part.has_ended()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future:
        _kept.discard(self)
        if not self._needed_parts():
            future = torch.futures.Future()
            future.set_result(self._results)
            return future
        for part in self._parts[:-1]:
            part.join()
        return self._parts[-1].complete(self._results)


#: For a call that ran on the caller's own stream. It is shared, since a `Work` is slow to make.
ENDED = Work((), [])
