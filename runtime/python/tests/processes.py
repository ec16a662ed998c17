"""Runs simulated ranks as processes, for what a thread cannot do: die, fork, or get a signal."""

import multiprocessing
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from ranks import start

# A rank then starts in milliseconds, from a process that has no job.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpy", "pytest", "symheap"])
PATIENCE = 60


@dataclass
class FolderStore:
    """It has no lock that a killed rank could leave taken."""

    folder: Path

    def path(self, key):
        return self.folder / key.replace("/", "-")

    def set(self, key, value):
        draft = self.path(f"draft/{key}")
        draft.write_bytes(value)
        draft.rename(self.path(key))

    def get(self, key):
        while not self.path(key).exists():
            time.sleep(0.002)
        return self.path(key).read_bytes()

    def add(self, key, amount):
        with self.path(key).open("ab", buffering=0) as counter:
            counter.write(bytes(amount))
            return counter.tell()


@dataclass
class Rank:
    """What a rank's own process has."""

    number: int
    ranks: int
    store: FolderStore
    pipe: Connection

    def start(self, **options):
        return start(self.store, self.number, self.ranks, **options)

    def tell(self, value):
        self.pipe.send(value)

    def idle(self):
        """Does nothing more, until the test is over."""
        with suppress(EOFError, OSError):
            self.pipe.recv()
        os._exit(0)

    def fork_a_loader(self):
        if os.fork() == 0:
            self.idle()


def run(body, rank, *arguments):
    try:
        rank.tell(body(rank, *arguments))
    except BaseException as error:
        rank.tell(error)
    rank.idle()


@dataclass
class Process:
    """What the test has of a rank."""

    process: multiprocessing.Process
    pipe: Connection

    def hear(self):
        """What it tells next. The last is what it has returned or raised."""
        assert self.pipe.poll(PATIENCE), f"{self.process.name} has hung"
        return self.pipe.recv()

    def signal(self, number):
        os.kill(self.process.pid, number)


@contextmanager
def processes(ranks, body, *arguments):
    """Calls `body(rank, *arguments)` in each. They stay alive until the block ends."""
    started = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for number in range(ranks):
                near, far = CONTEXT.Pipe()
                given = (body, Rank(number, ranks, FolderStore(Path(folder)), far), *arguments)
                process = CONTEXT.Process(target=run, args=given, name=f"rank {number}")
                process.start()
                far.close()
                started.append(Process(process, near))
            yield started
        finally:
            for own in started:
                if own.process.is_alive():
                    own.process.kill()
                own.pipe.close()
            for own in started:
                own.process.join()
