"""Sends and receives, which are held until something needs them and then start together.

A send ends only when it has been received, so ranks that all send first would wait for each other.
Most releases of PyTorch do not tell a back end in Python where `batch_isend_irecv` ends.
"""

import torch
from torch import Tensor

from ._collectives import Collectives
from ._lanes import Lane, Progress

#: Those of all groups, by their lanes.
held: dict[Lane, "Batch"] = {}


def start_held() -> None:
    for batch in list(held.values()):
        batch.started()


class Batch:
    """It is a `Progress`, whose methods start it."""

    def __init__(self, lane: Lane, collectives: Collectives) -> None:
        self._lane, self._collectives = lane, collectives
        self._sends: list[tuple[Tensor, int]] = []
        self._recvs: list[tuple[Tensor, int]] = []
        self._progress: Progress | None = None

    @staticmethod
    def of(lane: Lane, collectives: Collectives) -> "Batch":
        """The one that the lane's next send or receive joins."""
        return held.get(lane) or held.setdefault(lane, Batch(lane, collectives))

    def add(self, tensor: Tensor, peer: int, *, is_send: bool) -> None:
        self._lane.admit([tensor])
        (self._sends if is_send else self._recvs).append((tensor, peer))

    def started(self) -> Progress:
        if self._progress is None:
            if held.get(self._lane) is self:
                del held[self._lane]
            sends, recvs = self._sends, self._recvs
            self._progress = self._lane.start(lambda: self._collectives.transfer(sends, recvs))
            self._sends, self._recvs = [], []
        return self._progress

    def has_ended(self) -> bool:
        return self.started().has_ended()

    def join(self) -> None:
        self.started().join()

    def block(self, seconds: float | None) -> None:
        self.started().block(seconds)

    def complete(self, results: list[Tensor]) -> torch.futures.Future:
        return self.started().complete(results)
