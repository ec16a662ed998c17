"""A process group's communicators for one type of device, from their start to their end."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._bootstrap import Store
from .._communicator import Communicator
from .._errors import ClosedError, Error
from .._init import init
from .._jobs import Jobs, options_from_environment
from ._batches import held
from ._collectives import Collectives
from ._lanes import lane_of


@dataclass(frozen=True)
class Membership:
    """Who is in a process group, and how they meet."""

    name: str
    store: Store
    #: Their numbers in torch.distributed's world, and this rank's place among them.
    ranks: list[int]
    rank: int


class Channel:
    """A communicator, with the lane of its asynchronous calls."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.calls = Collectives(communicator)
        self.lane = lane_of(communicator)


class DeviceGroup:
    """Sends and receives have their own channel, so that they never wait behind a collective."""

    def __init__(
        self, jobs: Jobs, members: Membership, device_type: str, options: Mapping[str, Any]
    ) -> None:
        """Collective. `options` are `init`'s, and matter only if this starts a job."""

        def start() -> Communicator:
            # With PDL, one communicator's blocks can keep another's off the GPU.
            usual: dict[str, Any] = {"growing": True, "pdl": False}
            return init(
                store=members.store,
                rank=members.rank,
                world_size=len(members.ranks),
                outer_rank=members.ranks[members.rank],
                backend="cuda" if device_type == "cuda" else "sim",
                **{**usual, **options, **options_from_environment()},
            )

        self._jobs, self._name = jobs, members.name
        self._job, communicator = jobs.join(members.ranks, start)
        self.collectives = Channel(communicator)
        self.transfers = Channel(communicator.subgroup(range(communicator.world_size)))
        if device_type == "cuda":
            # Loading a kernel waits for the GPU, where a send may wait for the end of a barrier.
            communicator.prepare_collectives()
        self._channels = {"collectives": self.collectives, "transfers": self.transfers}
        self._timeouts: list[_native.TimeoutGuard] = []

    def set_timeout(self, seconds: float | None) -> None:
        """Without `seconds` it has the job's."""
        while self._timeouts:
            self._timeouts.pop().close()
        if seconds is not None:
            for channel in self._channels.values():
                self._timeouts.append(channel.communicator._native.timeout(seconds))

    def abort(self) -> None:
        held.pop(self.transfers.lane, None)
        with suppress(ClosedError):
            self.collectives.communicator.abort()
        self.close()

    def close(self) -> None:
        """It waits for other ranks only if it ends a job that has not failed."""
        for channel in self._channels.values():
            channel.lane.close()
        self.set_timeout(None)
        if self.collectives.communicator is self._job.world:
            self._jobs.end(self._job, waits=self._is_healthy())
            return
        # The job's own group may have been destroyed first.
        with suppress(ClosedError):
            for purpose, channel in self._channels.items():
                self._job.retire(f"{self._name}/{purpose}", channel.communicator)

    def _is_healthy(self) -> bool:
        try:
            self.collectives.communicator.check()
        except Error:
            return False
        return True
