"""How ranks swap their addresses: through a torch.distributed group, or a store."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeAlias

from ._arguments import whole_number
from ._errors import InvalidArgumentError, SetupError

AllGather: TypeAlias = Callable[[bytes], list[bytes]]
ProcessGroup: TypeAlias = Any
# What PyTorch tells a back end of a new group: `_DistributedBackendOptions`.
Description: TypeAlias = Any

#: For a store that has no timeout. It is PyTorch's default, since ranks may be loading weights.
_USUAL_PATIENCE = 30 * 60
_LONGEST_PAUSE = 0.05


class Meeting(NamedTuple):
    rank: int
    all_gather: AllGather
    #: This rank's number in a larger job, if it has one.
    outer_rank: int | None = None


class Store(Protocol):
    """What symheap uses of a `torch.distributed.Store`."""

    def set(self, key: str, value: bytes, /) -> None:
        """Gives a key its value."""

    def get(self, key: str, /) -> bytes:
        """Waits until the key has a value."""

    def add(self, key: str, amount: int, /) -> int:
        """Adds to a counter that starts at 0, and returns its new value."""


def through_group(group: ProcessGroup | None) -> Meeting:
    try:
        import torch.distributed as dist
    except ImportError:
        raise InvalidArgumentError("store", "without PyTorch, one is needed") from None
    if not dist.is_initialized():
        raise InvalidArgumentError("group", "call init_process_group first, or pass a store")
    try:
        rank = dist.get_rank(group)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError("group", f"PyTorch does not know {group!r}: {error}") from None
    if rank < 0:
        raise InvalidArgumentError("group", "this rank is not in it")

    def all_gather(own: bytes) -> list[bytes]:
        values = [b""] * dist.get_world_size(group)
        dist.all_gather_object(values, own, group)
        return values

    return Meeting(rank, all_gather, dist.get_rank())


def through_store(
    store: Store, rank: int | None, world_size: int | None, seconds: float | None
) -> Meeting:
    """It waits `seconds` for the other ranks, or else as long as the store would."""
    if missing := [name for name in ("set", "get", "add") if not hasattr(store, name)]:
        raise InvalidArgumentError("store", f"{store!r} has no method {missing[0]}")
    world_size, rank = whole_number(world_size, "world_size"), whole_number(rank, "rank")
    if world_size < 1:
        raise InvalidArgumentError("world_size", f"a store needs one from 1 up, not {world_size}")
    if not 0 <= rank < world_size:
        raise InvalidArgumentError("rank", f"a store needs one below {world_size}, not {rank}")
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"symheap/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    if seconds is None:
        its_own = getattr(store, "timeout", None)
        seconds = its_own.total_seconds() if isinstance(its_own, timedelta) else _USUAL_PATIENCE

    def all_gather(own: bytes) -> list[bytes]:
        turn = store.add(f"{prefix}/turns/{rank}", 1)
        store.set(f"{prefix}/{turn}/{rank}", own)
        _await(lambda other: store.add(f"{prefix}/turns/{other}", 0) >= turn, world_size, seconds)
        return [bytes(store.get(f"{prefix}/{turn}/{other}")) for other in range(world_size)]

    return Meeting(rank, all_gather)


def _await(has_come: Callable[[int], bool], ranks: int, seconds: float) -> None:
    """A store's `get` would name no rank, ignore Ctrl-C, and count the time of a suspension."""
    waited = 0.0
    for rank in range(ranks):
        while not has_come(rank):
            if waited >= seconds:
                missing = [
                    rank,
                    *(other for other in range(rank + 1, ranks) if not has_come(other)),
                ]
                message = f"rank(s) {missing} did not come to init within {seconds:g} s"
                raise SetupError(message, ranks=missing)
            pause = min(0.001 + waited / 10, _LONGEST_PAUSE)
            time.sleep(pause)
            waited += pause
