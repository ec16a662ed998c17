"""Where asynchronous calls run: on a stream of their own, or for the simulator, on a thread."""

import atexit
import concurrent.futures
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from .._communicator import Communicator
from .._errors import Error

Call: TypeAlias = Callable[[], object]
Outcome: TypeAlias = concurrent.futures.Future[None]

_POLL_SECONDS = 0.001


class Progress(Protocol):
    """Of a call that runs in a lane. Each method raises the call's failure."""

    def has_ended(self) -> bool:
        """It does not wait."""

    def join(self) -> None:
        """Makes the caller's later work follow the call. On a GPU the host does not wait."""

    def block(self, seconds: float | None) -> None:
        """Makes the host wait."""

    def complete(self, results: list[Tensor]) -> torch.futures.Future:
        """A future that is complete at once, as NCCL's are.

        Its callbacks then run on the caller's thread, so collectives in them keep their order.
        """


class Lane(Protocol):
    """Runs one communicator's calls, in order."""

    def admit(self, tensors: Iterable[Tensor]) -> None:
        """Lets the next call use these tensors as the caller's work so far leaves them."""

    def start(self, call: Call) -> Progress:
        """It does not wait."""

    def make_way(self) -> None:
        """Afterwards the caller may use the communicator itself, and the order is kept."""

    def close(self) -> None:
        """Waits until the communicator has been given every call."""


def lane_of(communicator: Communicator) -> Lane:
    gpu = communicator._native.job.gpu
    return _Thread(communicator) if gpu is None else _Stream(communicator, gpu)


def _too_late(seconds: float | None) -> Error:
    return Error(f"the call has not ended within {seconds} s, and goes on")


class _Stream:
    def __init__(self, communicator: Communicator, gpu: int) -> None:
        self.communicator = communicator
        # PyTorch deals streams from two pools, and most programs use only the other one.
        self.stream = torch.cuda.Stream(gpu, priority=-1)

    def caller(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.stream.device)

    def admit(self, tensors: Iterable[Tensor]) -> None:
        self.stream.wait_stream(self.caller())
        for tensor in tensors:
            tensor.record_stream(self.stream)

    def start(self, call: Call) -> Progress:
        with torch.cuda.stream(self.stream):
            call()
        return _StreamProgress(self, self.stream.record_event())

    def make_way(self) -> None:
        """The communicator itself orders calls that come on different streams."""

    def close(self) -> None:
        """It has been given each at the start."""


class _StreamProgress:
    def __init__(self, lane: _Stream, end: torch.cuda.Event) -> None:
        self._lane, self._end = lane, end

    def has_ended(self) -> bool:
        has_ended: bool = self._end.query()
        self._lane.communicator.check()
        return has_ended

    def join(self) -> None:
        self._lane.caller().wait_event(self._end)
        self._lane.communicator.check()

    def block(self, seconds: float | None) -> None:
        start = time.monotonic()
        if seconds is None:
            self._end.synchronize()
        while not self.has_ended():
            if seconds is not None and time.monotonic() - start > seconds:
                raise _too_late(seconds)
            time.sleep(_POLL_SECONDS)

    def complete(self, results: list[Tensor]) -> torch.futures.Future:
        self._lane.communicator.check()
        future = torch.futures.Future(devices=[self._lane.stream.device])
        # It records an event on the current stream, for which its consumers' streams then wait.
        with torch.cuda.stream(self._lane.stream):
            future.set_result(results)
        return future


class _Thread:
    """An executor's thread would hold up the exit of a rank that has failed, until the timeout."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._process = communicator, os.getpid()
        self._calls: queue.SimpleQueue[tuple[Call, Outcome] | None] = queue.SimpleQueue()
        self._latest: list[Outcome] = []
        self._thread = threading.Thread(target=self._work, name="symheap", daemon=True)
        self._thread.start()
        atexit.register(self._abort)

    def _work(self) -> None:
        # Only there may the caller's inference tensors be written.
        with torch.inference_mode():
            while self._run(self._calls.get()):
                pass

    @staticmethod
    def _run(item: tuple[Call, Outcome] | None) -> bool:
        """False at the end. A function of its own keeps no tensor alive between calls."""
        if item is not None:
            call, outcome = item
            try:
                call()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
        return item is not None

    def admit(self, tensors: Iterable[Tensor]) -> None:
        """The caller's work has ended, and the call keeps its tensors."""

    def start(self, call: Call) -> Progress:
        # A lane that is closed, or a forked child's, has no thread that would answer.
        self._communicator.check()
        outcome: Outcome = concurrent.futures.Future()
        self._latest = [outcome]
        self._calls.put((call, outcome))
        return _ThreadProgress(outcome)

    def make_way(self) -> None:
        for outcome in self._latest:
            # Its failure is for its own `wait` to raise.
            outcome.exception()

    def close(self) -> None:
        self._stop()
        atexit.unregister(self._abort)

    def _stop(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _abort(self) -> None:
        """Python must not finalise while the thread is inside PyTorch."""
        if os.getpid() == self._process:
            if not all(outcome.done() for outcome in self._latest):
                self._communicator.abort()
            self._stop()


class _ThreadProgress:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def has_ended(self) -> bool:
        if has_ended := self._outcome.done():
            self._outcome.result()
        return has_ended

    def join(self) -> None:
        self._outcome.result()

    def block(self, seconds: float | None) -> None:
        concurrent.futures.wait([self._outcome], seconds)
        if not self.has_ended():
            raise _too_late(seconds)

    def complete(self, results: list[Tensor]) -> torch.futures.Future:
        self.join()
        future = torch.futures.Future()
        future.set_result(results)
        return future
