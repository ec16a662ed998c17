"""Runs simulated ranks as threads. That works only because every wait releases the GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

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


def integers(rank, shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(-100, 100, shape).astype(dtype)


def total(ranks, shape, dtype=np.float32):
    return sum(integers(rank, shape, dtype) for rank in ranks)
