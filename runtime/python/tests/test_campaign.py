"""Jobs that go wrong as real ones do. Each rank that is left must name the right culprits.

A life follows from its number. `SYMHEAP_CAMPAIGN=0..60` runs those instead of one of each kind.
"""

import functools
import os
import random
import signal
import time
from dataclasses import dataclass

import numpy as np
import pytest
from processes import FolderStore, processes

import symheap

TIMEOUT = 1
#: What a rank can do wrong, and the verdict for that.
VERDICTS = {
    "sleep": "not_issued",
    "close": "not_issued",
    "stop": "unresponsive",
    "raise": "died",
    "fork, kill": "died",
}
CALLS = ["all_reduce", "all_gather", "barrier", "session"]
KINDS = [
    "early close",
    "exception",
    "fork, kill",
    "subgroup",
    "two at once",
    "suspension",
    "set-up",
    "teardown",
]


@dataclass
class Life:
    ranks: int
    #: Each is "world" or "part", and what is done on that communicator.
    steps: list
    #: Of each culprit, its fault. All come before the step `at`.
    faults: dict
    at: int


def program(calls):
    return [
        ("world", "init"),
        ("world", "start"),
        ("world", "split"),
        ("world", "session_buffer"),
        ("part", "session_buffer"),
        *calls,
        ("world", "barrier"),
        ("part", "close"),
        ("world", "close"),
    ]


def plan(number):
    draw, (round_, kind) = random.Random(number), divmod(number, len(KINDS))
    # The first round compiles no kernel that other tests do not, and skips the patient start-up.
    ranks, first_set_up = (draw.randint(3, 5), 0) if round_ else (3, 2)
    calls = [(draw.choice(["world", "part"]), draw.choice([*CALLS, "empty"])) for _ in range(5)]
    calls += [("part", draw.choice(CALLS)), ("world", draw.choice(CALLS))]
    draw.shuffle(calls)
    steps = program(calls)
    middle = range(steps.index(calls[0]), len(steps) - 2)
    # No rank is left to close or to raise in before `init` has returned.
    set_up = draw.randrange(first_set_up, middle[0])
    in_set_up = ["sleep", "stop", "fork, kill"] + (["raise"] if set_up > 1 else [])
    count, faults, places = {
        "early close": (1, ["close"], middle),
        "exception": (1, ["raise"], middle),
        "fork, kill": (1, ["fork, kill"], middle),
        "subgroup": (1, ["sleep", "stop"], [at for at in middle if steps[at][0] == "part"]),
        # In a part, one of the two might hold nobody up.
        "two at once": (2, list(VERDICTS), [at for at in middle if steps[at][0] == "world"]),
        "suspension": (1, ["suspend all"], range(first_set_up, len(steps))),
        "set-up": (1, in_set_up, [set_up]),
        "teardown": (1, sorted(VERDICTS.keys() - {"close"}), [len(steps) - 2, len(steps) - 1]),
    }[KINDS[kind]]
    planted = {rank: draw.choice(faults) for rank in draw.sample(range(ranks), count)}
    return Life(ranks, steps, planted, draw.choice(places))


class EndOfData(Exception):
    pass


def commit(fault, rank):
    rank.tell(time.monotonic())
    match fault:
        case "sleep":
            rank.idle()
        case "close":
            raise EndOfData
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise":
            raise ZeroDivisionError
        case "fork, kill":
            rank.fork_a_loader()
            os.kill(os.getpid(), signal.SIGKILL)
        case "suspend all":
            # The others are waiting for this rank when they are stopped.
            rank.pipe.recv()


class StoreThatStumbles(FolderStore):
    """Calls `stumble` as the ranks' meeting ends, which is the only way into the middle of init."""

    def __init__(self, folder, ranks, stumble):
        super().__init__(folder)
        self.gets_left, self.stumble = 2 * ranks, stumble

    def get(self, key):
        value = super().get(key)
        self.gets_left -= 1
        if self.gets_left == 0:
            self.stumble()
        return value


def take(step, communicator, buffer):
    ranks, ones = communicator.world_size, np.ones(8, np.float32)
    match step:
        case "all_reduce":
            assert (communicator.all_reduce(ones) == ranks).all()
        case "all_gather":
            assert communicator.all_gather(ones, np.zeros((ranks, 8), np.float32)).all()
        case "session":
            with buffer.session() as session:
                assert session.all_gather(ones).wait().all()
        case "empty":
            communicator.empty(8, np.float32)
        case _:
            getattr(communicator, step)()


def live(rank, life, timeout):
    def before(at):
        if at == life.at and rank.number in life.faults:
            commit(life.faults[rank.number], rank)

    before(0)
    rank.store = StoreThatStumbles(rank.store.folder, rank.ranks, lambda: before(1))
    world = rank.start(timeout=timeout, setup_timeout=3 * timeout if life.at <= 1 else None)
    communicators, buffers = {"world": world}, {}
    with world:
        try:
            for at, (name, step) in list(enumerate(life.steps))[2:]:
                before(at)
                if step == "split":
                    communicators["part"] = world.split(rank.number % 2)
                elif step == "session_buffer":
                    buffers[name] = communicators[name].session_buffer(1 << 12, 1)
                else:
                    take(step, communicators[name], buffers[name])
        except EndOfData:
            pass
        except symheap.Error as error:
            # Leaving at once would make this rank a second culprit for those that still wait.
            rank.tell(error)
            rank.idle()
    return "passed"


@functools.cache
def compile_kernels(ranks):
    calls = [(name, call) for name in ("world", "part") for call in CALLS]
    with processes(ranks, live, Life(ranks, program(calls), {}, 2), 60) as job:
        assert [rank.hear() for rank in job] == ["passed"] * ranks


def suspend(job):
    time.sleep(TIMEOUT / 10)
    for rank in job:
        rank.signal(signal.SIGSTOP)
    time.sleep(1.5 * TIMEOUT)
    for rank in job:
        rank.signal(signal.SIGCONT)


def check(error, life):
    kinds = {VERDICTS[fault] for fault in life.faults.values()}
    if isinstance(error, symheap.MismatchError):
        # It closed where the others took a step on the host.
        assert any(f"rank {rank} came to close" in str(error) for rank in life.faults), error
        return
    if isinstance(error, symheap.SetupError):
        culprits = error.ranks
    else:
        assert isinstance(error, symheap.HangError) and error.verdict, repr(error)
        assert error.verdict.kind in kinds, error
        culprits = error.verdict.culprits
    if "died" in kinds:
        # A death is told at once, before anyone can know that another rank is late too.
        assert {*culprits} <= life.faults.keys(), error
        assert any(VERDICTS[life.faults[rank]] == "died" for rank in culprits), error
    else:
        assert culprits == sorted(life.faults), error
    if {*life.faults.values()} == {"close"}:
        assert "closed" in str(error)


LIVES = range(*map(int, os.environ.get("SYMHEAP_CAMPAIGN", f"0..{len(KINDS)}").split("..")))


@pytest.mark.parametrize(
    "life", [plan(n) for n in LIVES], ids=[f"{n} {KINDS[n % len(KINDS)]}" for n in LIVES]
)
def test_life(life):
    compile_kernels(life.ranks)
    with processes(life.ranks, live, life, TIMEOUT) as job:
        first = min(life.faults)
        planted = job[first].hear()
        if life.faults[first] == "suspend all":
            suspend(job)
            job[first].pipe.send("go on")
            assert [rank.hear() for rank in job] == ["passed"] * life.ranks
            return
        for number in set(range(life.ranks)) - life.faults.keys():
            check(job[number].hear(), life)
        if life.at > 1:
            assert time.monotonic() - planted < TIMEOUT + 5
