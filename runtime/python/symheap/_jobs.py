"""Communicators for a framework's groups, which may be any of its ranks and come at any time.

NVSHMEM starts once in a process. So the first group starts a job, and later ones are its subgroups.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ._communicator import Communicator
from ._errors import InvalidArgumentError


@dataclass
class Job:
    world: Communicator
    #: The framework's number for each of its ranks.
    ranks: list[int]
    #: Communicators that this rank is done with, by names that their members share.
    _retired: dict[str, Communicator] = field(default_factory=dict)

    def subgroup(self, ranks: Sequence[int]) -> Communicator:
        """A communicator over these of the framework's ranks. Collective over them."""
        places = {rank: place for place, rank in enumerate(self.ranks)}
        communicator = self.world.subgroup(places[rank] for rank in ranks)
        self._free_retired(communicator)
        return communicator

    def retire(self, name: str, communicator: Communicator) -> None:
        """Local, since frameworks let ranks leave a group one by one. Freeing comes later."""
        communicator._native.announce_closing()
        self._retired[name] = communicator

    def _free_retired(self, present: Communicator) -> None:
        """Closes those whose members are all present, and have all retired them."""
        own = sorted(self._retired)
        names = dict(zip(present.members, present._native.gather_names(own), strict=True))
        for name in own:
            if all(name in names.get(member, ()) for member in self._retired[name].members):
                self._retired.pop(name).close()


class Jobs:
    """Those that a framework has running in this process."""

    def __init__(self) -> None:
        self._running: list[Job] = []

    def join(
        self, ranks: Sequence[int], start: Callable[[], Communicator]
    ) -> tuple[Job, Communicator]:
        """A communicator over `ranks`, and its job, which is new if none has them all."""
        for job in self._running:
            if set(ranks) <= set(job.ranks):
                return job, job.subgroup(ranks)
        job = Job(start(), list(ranks))
        self._running.append(job)
        return job, job.world

    def end(self, job: Job, *, waits: bool) -> None:
        """Collective if it `waits` for the other ranks, which lets it free the heap."""
        self._running = [other for other in self._running if other is not job]
        if waits:
            job.world.close()
        else:
            job.world._abandon()

    def abandon_all(self) -> None:
        for job in self._running:
            self.end(job, waits=False)


def options_from_environment() -> dict[str, int]:
    """Those of `init` that a user may need where it is a framework that calls it."""
    options = {}
    for option in ("heap_bytes", "max_sms", "timeout"):
        variable = f"SYMHEAP_{option.upper()}"
        if value := os.environ.get(variable):
            if not value.isdecimal():
                raise InvalidArgumentError(variable, f"{value!r} is not a whole number")
            options[option] = int(value)
    return options
