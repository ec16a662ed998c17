"""Ranks that leave a job before the others, and how those hear of it."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import check_output
from types import SimpleNamespace

import numpy as np
import pytest
from processes import processes
from ranks import MemoryStore, job, on_threads, start

import symheap
from symheap._bootstrap import through_store

#: Far longer than any of these tests may take.
NEVER = 40


def blame(error):
    return error.verdict.kind, error.verdict.culprits


@pytest.mark.parametrize("closed", ["world", "split"])
def test_a_rank_that_runs_out_of_data_and_closes_is_named(closed):
    store = MemoryStore()

    def body(rank):
        world = start(store, rank, 3, timeout=0.5, setup_timeout=NEVER)
        communicator = world if closed == "world" else world.split(0)
        # It outlives the job, as a program's tensors usually do.
        data = communicator.empty(8, np.float32)
        with pytest.raises(symheap.HangError, match="it has closed") as hang, world, communicator:
            for _ in range(1 if rank == 1 else 2):
                communicator.all_reduce(data)
        data[:] = 0
        return blame(hang.value)

    assert on_threads(3, body) == [("not_issued", [1])] * 3


@pytest.mark.parametrize(
    "wait",
    [
        lambda world: world.barrier(),
        lambda world: world.empty(8, np.float32),
        lambda world: world.close(),
    ],
    ids=["call", "set-up", "teardown"],
)
def test_the_others_hear_at_once_of_an_exception_inside_with(wait):
    store = MemoryStore()

    def body(rank):
        with pytest.raises((ZeroDivisionError, symheap.HangError)[rank]) as raised:  # noqa: SIM117
            with start(store, rank, 2, timeout=NEVER) as world:
                world.prepare_collectives()
                began = time.monotonic()
                if rank == 0:
                    time.sleep(0.1)
                    raise ZeroDivisionError
                wait(world)
        assert time.monotonic() - began < 5
        return raised.value

    assert blame(on_threads(2, body)[1]) == ("died", [0])


def test_the_others_hear_at_once_of_an_exception_that_leaves_only_a_split():
    store, has_failed = MemoryStore(), threading.Event()

    def body(rank):
        part = start(store, rank, 2, timeout=NEVER).split(0)
        part.prepare_collectives()
        if rank == 0:
            with pytest.raises(ZeroDivisionError), part:
                raise ZeroDivisionError
            return has_failed.wait(10)
        with pytest.raises(symheap.HangError, match="it has dropped") as hang:
            part.barrier()
        has_failed.set()
        return blame(hang.value)

    assert on_threads(2, body) == [True, ("not_issued", [0])]


def test_a_handler_that_was_registered_before_init_can_make_calls_at_exit():
    program = """
import atexit, ranks
atexit.register(lambda: print(world.barrier(), world.dump_state()["group_size"]))
world = ranks.start()
world.prepare_collectives()
"""
    assert check_output([sys.executable, "-c", program], cwd=Path(__file__).parent) == b"None 1\n"


def test_aborting_the_world_ends_the_waits_of_its_splits():
    store, has_ended = MemoryStore(), threading.Event()

    def body(rank):
        world = start(store, rank, 2, timeout=NEVER)
        parent = world.split(0)
        part, sibling = parent.split(0), world.split(0)
        part.prepare_collectives()
        if rank == 1:
            return has_ended.wait(10)
        sibling.abort()
        world.check()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(part.barrier)
            while part.dump_state()["started"] == 0:
                time.sleep(0.01)
            world.abort()
            assert isinstance(waiting.exception(), symheap.AbortedError)
        has_ended.set()
        with pytest.raises(symheap.AbortedError):
            parent.check()
        return True

    assert on_threads(2, body) == [True, True]


def in_a_subgroup(rank, members):
    """With a stand-in for PyTorch. verdicts_under_torchrun.py has the real one."""
    group, (_, gather, _) = object(), through_store(rank.store, rank.number, rank.ranks, NEVER)

    def all_gather_object(values, own, _):
        values[:] = gather(own)

    dist = SimpleNamespace(
        is_initialized=lambda: True,
        get_rank=lambda group=None: rank.number if group else members[rank.number],
        get_world_size=lambda _: rank.ranks,
        all_gather_object=all_gather_object,
    )
    torch = SimpleNamespace(distributed=dist, Tensor=type("Tensor", (), {}))
    sys.modules.update({"torch": torch, "torch.distributed": dist})
    world = symheap.init(group, backend="sim", timeout=0.5, setup_timeout=NEVER)
    world.prepare_collectives()
    if rank.number == 1:
        rank.idle()
    world.barrier()


def test_a_verdict_in_a_subgroup_gives_the_whole_jobs_numbers_too():
    with processes(2, in_a_subgroup, [5, 7]) as ranks:
        error = ranks[0].hear()
    assert (blame(error), error.verdict.outer_culprits) == (("not_issued", [1]), [7])
    assert "rank 7" in str(error)


def test_ranks_may_close_at_different_times_with_tensors_alive():
    def body(world):
        tensor = world.empty(8, np.float32) if world.rank == 0 else world.empty(8, np.float32).size
        time.sleep(0.05 * world.rank)
        return tensor

    kept, *_ = job(3, body)
    kept[:] = 1
    assert kept.sum() == 8
