"""How ranks swap their addresses: through a torch.distributed group, or a store."""

import os
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from ._errors import InvalidArgumentError

AllGather: TypeAlias = Callable[[bytes], list[bytes]]
ProcessGroup: TypeAlias = Any


class Store(Protocol):
    """What symheap uses of a `torch.distributed.Store`."""

    def set(self, key: str, value: bytes, /) -> None:
        """Gives a key its value."""

    def get(self, key: str, /) -> bytes:
        """Waits until the key has a value."""

    def add(self, key: str, amount: int, /) -> int:
        """Adds to a counter that starts at 0, and returns its new value."""


def through_group(group: ProcessGroup | None) -> tuple[int, AllGather]:
    try:
        import torch.distributed as dist
    except ImportError:
        raise InvalidArgumentError("store", "without PyTorch, one is needed") from None
    if not dist.is_initialized():
        raise InvalidArgumentError("group", "call init_process_group first, or pass a store")
    if dist.get_rank(group) < 0:
        raise InvalidArgumentError("group", "this rank is not in it")

    def all_gather(own: bytes) -> list[bytes]:
        values = [b""] * dist.get_world_size(group)
        dist.all_gather_object(values, own, group)
        return values

    return dist.get_rank(group), all_gather


def through_store(store: Store, rank: int | None, world_size: int | None) -> tuple[int, AllGather]:
    if world_size is None or world_size < 1:
        raise InvalidArgumentError("world_size", f"a store needs one from 1 up, not {world_size}")
    if rank is None or not 0 <= rank < world_size:
        raise InvalidArgumentError("rank", f"a store needs one below {world_size}, not {rank}")
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"symheap/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"

    def all_gather(own: bytes) -> list[bytes]:
        turn = store.add(f"{prefix}/turns/{rank}", 1)
        store.set(f"{prefix}/{turn}/{rank}", own)
        return [bytes(store.get(f"{prefix}/{turn}/{other}")) for other in range(world_size)]

    return rank, all_gather
