"""Ranks that fork, as they do to start a data loader's workers."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from processes import processes
from ranks import in_own_process, start

import symheap


def fork_and_wait_to_be_killed(rank):
    world = rank.start(timeout=40)
    world.prepare_collectives()
    if rank.number == 1:
        rank.fork_a_loader()
        rank.tell("forked")
        rank.idle()
    world.barrier()


def test_a_child_does_not_hide_its_parents_death():
    with processes(2, fork_and_wait_to_be_killed) as ranks:
        assert ranks[1].hear() == "forked"
        ranks[1].signal(signal.SIGKILL)
        killed, verdict = time.monotonic(), ranks[0].hear().verdict
        assert time.monotonic() - killed < 5
    assert (verdict.kind, verdict.culprits) == ("died", [1])


def fork_children_that_exit():
    def try_to_use(world, session, tensor):
        for call in [world.barrier, world.check, lambda: session.all_gather(tensor)]:
            with pytest.raises(symheap.UnsupportedError, match="fork"):
                call()
        world.abort()
        with start() as own:
            own.barrier()

    def run(child):
        """The child leaves these blocks, and then the interpreter, as any program does."""
        with start() as world, world.split(0) as part, world.timeout(60):
            tensor, buffer = part.empty(8, np.float32), world.session_buffer(1024, 2)
            tensor[:] = 3
            with buffer.session() as session:
                pending = session.all_gather(tensor)
                if (pid := os.fork()) == 0:
                    return child(world, session, tensor) or "child"
                assert os.waitpid(pid, 0)[1] == 0
                assert (pending.wait() == 3).all()
            assert (part.all_reduce(tensor) == 3).all()

    for child in [try_to_use, lambda *_: sys.exit()]:
        if run(child) == "child":
            return


def test_a_child_that_exits_leaves_the_job_alone():
    in_own_process(fork_children_that_exit)
