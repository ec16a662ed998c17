"""Runs simulated ranks as threads. That works only because every wait releases the GIL."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import symheap


class MemoryStore:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def set(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            if not self.changed.wait_for(lambda: key in self.values, timeout=60):
                raise TimeoutError(key)
            return self.values[key]

    def add(self, key, amount):
        with self.changed:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]


def start(store=None, rank=0, ranks=1, **options):
    options = {"backend": "sim", "heap_bytes": 32 << 20} | options
    return symheap.init(store=store or MemoryStore(), rank=rank, world_size=ranks, **options)


def on_threads(ranks, body):
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(body, range(ranks)))


def job(ranks, body, **options):
    store = MemoryStore()

    def run(rank):
        with start(store, rank, ranks, **options) as communicator:
            return body(communicator)

    return on_threads(ranks, run)


def in_own_process(function):
    """For what could crash, or needs the whole process. It must end cleanly and print nothing."""
    program = f"from {function.__module__} import *; {function.__name__}()"
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, timeout=120
    )
    assert (ended.returncode, ended.stderr.decode()) == (0, "")


@contextmanager
def refused(argument, reason=None):
    with pytest.raises(symheap.InvalidArgumentError, match=reason) as refusal:
        yield
    assert refusal.value.argument == argument


def integers(rank, shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(-100, 100, shape).astype(dtype)


def total(ranks, shape, dtype=np.float32):
    return sum(integers(rank, shape, dtype) for rank in ranks)
