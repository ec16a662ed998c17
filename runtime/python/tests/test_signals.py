"""Ctrl-C and other signals during a wait."""

import signal
import sys
import time

import numpy as np
import pytest
from processes import processes

import symheap

# The C library unmaps an array this large when it is freed, so a kernel left running would crash.
LARGE = 1 << 20


def in_a_session(world, buffer):
    with buffer.session() as session:
        session.all_gather(np.ones(LARGE, np.float32))


WAITS = {
    "call": lambda world, _: world.all_reduce(np.ones(LARGE, np.float32)),
    "session": in_a_session,
    "set-up": lambda world, _: world.empty(8, np.float32),
    "teardown": lambda world, _: world.close(),
}


def ready(rank):
    # A shell's background jobs inherit SIG_IGN.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    world = rank.start(timeout=40)
    world.prepare(np.ones(LARGE, np.float32))
    return world, world.session_buffer(8 * LARGE, 1, overlap_from=0)


def interrupt(rank, number):
    """Gives what the rank tells after the signal, which must come within a second."""
    assert rank.hear() == "waiting"
    time.sleep(0.2)
    rank.signal(number)
    sent, told = time.monotonic(), rank.hear()
    assert time.monotonic() - sent < 1
    return told


def wait_for_rank_1(rank, wait):
    world, buffer = ready(rank)
    if rank.number == 1:
        rank.idle()
    with pytest.raises(symheap.Error), world:
        try:
            rank.tell("waiting")
            WAITS[wait](world, buffer)
        except KeyboardInterrupt:
            rank.tell("interrupted")
        # This rank is out of step now.
        WAITS["set-up" if wait == "set-up" else "call"](world, buffer)
    return "ended"


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    with processes(2, wait_for_rank_1, wait) as ranks:
        assert interrupt(ranks[0], signal.SIGINT) == "interrupted"
        assert ranks[0].hear() == "ended"


def with_a_handler(rank, handler):
    world, _ = ready(rank)
    if rank.number == 1:
        rank.pipe.recv()
    else:
        signal.signal(signal.SIGTERM, lambda *_: handler(rank, world))
        rank.tell("waiting")
    return world.all_reduce(np.ones(LARGE, np.float32))[0]


def look_around(rank, world):
    with pytest.raises(symheap.InvalidArgumentError, match="signal handler"):
        world.empty(8, np.float32)
    world.check()
    rank.tell(world.dump_state()["enqueued"])


def test_a_wait_goes_on_after_a_handler_that_returns():
    with processes(2, with_a_handler, look_around) as ranks:
        assert interrupt(ranks[0], signal.SIGTERM) == 1
        ranks[1].pipe.send("go on")
        assert [rank.hear() for rank in ranks] == [2, 2]


def close_and_exit(_, world):
    world.close()
    sys.exit(7)


def test_a_handler_may_close_and_exit():
    with processes(2, with_a_handler, close_and_exit) as ranks:
        assert interrupt(ranks[0], signal.SIGTERM).code == 7
