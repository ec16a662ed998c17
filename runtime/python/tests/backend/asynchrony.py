"""`async_op`, futures, and sends and receives."""

from datetime import timedelta
from unittest import SkipTest

import torch
import torch.distributed as dist

from .rank import (
    DEVICE,
    NEXT,
    PATIENCE,
    PREVIOUS,
    RANK,
    assert_equal,
    meet,
    of_all,
    raises,
    values,
    zeros,
)


def check_a_call_returns_before_the_other_ranks_have_come():
    # On a GPU the first call of a kind loads its kernel, which may wait for the device.
    dist.all_reduce(zeros(9))
    data = values(RANK, 9)
    if RANK == 0:
        work = dist.all_reduce(data, async_op=True)
        assert not work.is_completed()
        with raises("Error", "has not ended within 0.01 s"):
            work.wait(timedelta(milliseconds=10))
    meet()
    if RANK != 0:
        work = dist.all_reduce(data, async_op=True)
    assert work.wait(PATIENCE) and work.is_completed() and work.is_success()
    assert_equal(work.result(), [of_all(9).sum(0)])


def check_calls_keep_their_order_however_they_are_waited_for():
    data = values(RANK, 9)
    works = [dist.all_reduce(data, async_op=True) for _ in range(3)]
    dist.all_reduce(data)
    assert_equal(data, of_all(9).sum(0) * 27)
    assert all(work.wait() for work in reversed(works))


def check_a_futures_callback_may_wait_for_a_collective():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(values(RANK, 9), async_op=True).get_future().then(again)
    assert_equal(future.wait(), of_all(9).sum(0) * 3)


def check_a_ring_in_which_all_send_first():
    for count in [1, 100_000]:
        own, received = values(RANK, count), zeros(2, count)
        works = [dist.isend(own, NEXT), dist.irecv(received[0], PREVIOUS)]
        assert all(work.wait() for work in works)
        batch = [dist.P2POp(dist.isend, own, PREVIOUS), dist.P2POp(dist.irecv, received[1], NEXT)]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
        assert_equal(received, of_all(count, ranks=[PREVIOUS, NEXT]))


def check_sends_match_in_their_order_and_involve_two_ranks():
    received = zeros(4, 2).T
    if RANK == 2:
        for work in [dist.isend(own, 0) for own in values(7, 2, 4)]:
            work.wait()
    if RANK == 0:
        assert [dist.recv(own, 2) for own in received] == [2, 2]
        assert_equal(received, values(7, 2, 4))
    meet()


def check_sends_and_collectives_do_not_wait_for_each_other():
    for receives_first in [False, True]:
        data = values(RANK, 9)
        work = dist.isend(data, 1) if RANK == 0 else None
        if RANK == 1 and receives_first:
            dist.recv(data, 0)
        dist.barrier()
        if RANK == 1 and not receives_first:
            dist.recv(data, 0)
        assert work is None or work.wait()
        assert_equal(data, values(0 if RANK == 1 else RANK, 9))


def check_waiting_for_a_collective_starts_a_send():
    total, data = values(RANK, 9), values(RANK, 9)
    if RANK == 1:
        dist.recv(data, 0)
    works = [dist.all_reduce(total, async_op=True), *([dist.isend(data, 1)] if RANK == 0 else [])]
    assert all(work.wait() for work in works)
    assert_equal([total, data], [of_all(9).sum(0), values(0 if RANK == 1 else RANK, 9)])


def check_streams_and_graphs():
    if DEVICE != "cuda":
        raise SkipTest("for want of a GPU")
    source, data = values(RANK, 1 << 16), zeros(1 << 16)

    def late_input_and_early_use():
        torch.cuda._sleep(20_000_000)
        dist.all_reduce(data.copy_(source), async_op=True).wait()
        dist.all_reduce(data)
        return data + 1

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        assert_equal(late_input_and_early_use(), of_all(1 << 16).sum(0) * 3 + 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = late_input_and_early_use()
    for factor in [2, 4]:
        source *= 2
        graph.replay()
        assert_equal(output, of_all(1 << 16).sum(0) * 3 * factor + 1)
