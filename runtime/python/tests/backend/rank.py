"""What the checks share."""

import itertools
import re
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from pytorch_rank import DEVICE, RANK, RANKS

PATIENCE = timedelta(seconds=300)
NEXT, PREVIOUS = (RANK + 1) % RANKS, (RANK - 1) % RANKS
STORE = next(dist.rendezvous("env://", timeout=PATIENCE))[0]
_numbers = itertools.count()


def meet():
    """A barrier that does not involve the back end."""
    keys = [f"meeting {number}/{rank}" for number in [next(_numbers)] for rank in range(RANKS)]
    STORE.set(keys[RANK], "")
    STORE.wait(keys)


@contextmanager
def world(backend):
    store = dist.PrefixStore(f"world {next(_numbers)}", STORE)
    dist.init_process_group(backend, store=store, rank=RANK, world_size=RANKS, timeout=PATIENCE)
    meet()
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of a sum gives the same."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-9, 10, shape, generator=generator).to(DEVICE, dtype)


def of_all(*shape, dtype=torch.float32, ranks=range(RANKS)):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in ranks])


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextmanager
def raises(name, words):
    """By the type's name, so that no check needs to import symheap."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != name or not re.search(words, str(error)):
            raise
    else:
        raise AssertionError(f"there was no {name}")
