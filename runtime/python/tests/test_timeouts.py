"""The timeout of `init`, and other timeouts for a while."""

import signal
import threading
import time
from datetime import timedelta

import numpy as np
import pytest
from processes import processes
from ranks import MemoryStore, job, on_threads, refused, start

import symheap

SHORT = {"timeout": 0.3, "setup_timeout": 60}


def test_a_longer_timeout_covers_a_checkpoint_and_ends_with_its_block():
    store, has_failed = MemoryStore(), threading.Event()

    def body(rank):
        world = start(store, rank, 2, **SHORT)
        world.prepare_collectives()
        with world.timeout(60):
            time.sleep(1 if rank == 0 else 0)
            world.barrier()
        if rank == 0:
            return has_failed.wait(10)
        with pytest.raises(symheap.HangError, match=r"timeout\(") as hang:
            world.barrier()
        has_failed.set()
        return hang.value.verdict.kind, hang.value.verdict.culprits

    assert on_threads(2, body) == [True, ("not_issued", [0])]


def test_only_the_late_rank_needs_the_longer_timeout():
    def body(world):
        world.prepare_collectives()
        if world.rank == 0:
            with world.timeout(60):
                time.sleep(1)
        return world.all_gather(np.ones(1, np.int8), np.zeros(2, np.int8)).sum()

    assert job(2, body, **SHORT) == [2, 2]


def checkpoint(rank, late):
    with rank.start(timeout=3) as world:
        world.prepare_collectives()
        if rank.number == late:
            with world.timeout(60):
                rank.tell("writing")
                rank.pipe.recv()
        world.barrier()
    return "passed"


@pytest.mark.parametrize("late", [0, 1], ids=["the leader", "another"])
def test_a_moment_of_silence_does_not_end_a_checkpoint(late):
    with processes(2, checkpoint, late) as ranks:
        assert ranks[late].hear() == "writing"
        for pause, sent in [(3.5, signal.SIGSTOP), (2.3, signal.SIGCONT)]:
            time.sleep(pause)
            ranks[late].signal(sent)
        ranks[late].pipe.send("written")
        assert [rank.hear() for rank in ranks] == ["passed"] * 2


def test_a_rank_that_hangs_after_its_checkpoint_is_the_only_one_missed_in_a_step():
    store, have_failed = MemoryStore(), threading.Barrier(4)

    def body(rank):
        world = start(store, rank, 4, timeout=0.5)
        try:
            if rank == 3:
                with world.timeout(60):
                    return time.sleep(4)
            with pytest.raises(symheap.SetupError) as failure:
                world.empty(8, np.float32)
            return failure.value.ranks
        finally:
            have_failed.wait(20)

    assert on_threads(4, body) == [[3], [3], [3], None]


def test_closing_a_split_has_the_timeout_of_set_up():
    def body(world):
        with world.split(0):
            time.sleep(3.5 * world.rank)
        return world.rank

    assert job(2, body, **SHORT) == [0, 1]


def test_a_shorter_timeout_holds_inside_a_longer_one():
    store, has_failed = MemoryStore(), threading.Event()

    def body(rank):
        world = start(store, rank, 2)
        world.prepare_collectives()
        if rank == 0:
            return has_failed.wait(10)
        with pytest.raises(symheap.HangError), world.timeout(60), world.timeout(0.3):
            world.barrier()
        has_failed.set()
        return True

    assert on_threads(2, body) == [True, True]


def test_a_bad_timeout_is_refused():
    with start() as world:
        for seconds in [0, -1, float("nan"), float("inf"), 1e18, None, "1"]:
            with refused("seconds"), world.timeout(seconds):
                pytest.fail("the block was entered")
    with pytest.raises(symheap.ClosedError), world.timeout(1):
        pytest.fail("the block was entered")
    for name in ["timeout", "setup_timeout"]:
        with refused(name):
            start(ranks=2, **{name: 0})


def test_the_timeout_covers_set_up():
    store, has_failed = MemoryStore(), threading.Event()

    def body(rank):
        world = start(store, rank, 2, timeout=0.5)
        if rank == 1:
            return has_failed.wait(10)
        with pytest.raises(symheap.SetupError) as failure:
            world.empty(8, np.float32)
        has_failed.set()
        return failure.value.ranks

    assert on_threads(2, body) == [[1], True]


def test_the_ranks_that_never_come_to_init_are_named():
    store = MemoryStore()
    store.timeout = timedelta(seconds=0.2)
    with pytest.raises(symheap.SetupError, match="did not come") as failure:
        start(store, 1, 3)
    assert failure.value.ranks == [0, 2]
