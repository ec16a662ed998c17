"""Hangs in a PyTorch job of three ranks. The arguments name the checks.

The culprit only sleeps or returns, because killing or stopping a rank can leave a GPU unusable.
"""

import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
from pytorch_rank import DEVICE, RANK, filled, run_named

import symheap

TIMEOUT, PATIENCE = 2, 300
REPLAYS, CALLS_IN_GRAPH = 5, 3


def start(group=None, timeout=PATIENCE):
    """Only a call that is meant to hang gets a short timeout, since the machine may be busy."""
    communicator, data = symheap.init(group, timeout=timeout), filled(0, 1 << 12)
    communicator.prepare(data)
    return communicator, data


@contextmanager
def rank_1_is_blamed(call, words=""):
    try:
        yield
    except symheap.HangError as error:
        print(f"rank {RANK}: {error}", flush=True)
        verdict = error.verdict
        assert (verdict.kind, verdict.culprits, verdict.call) == ("not_issued", [1], call), verdict
        assert words in str(error)
    else:
        raise AssertionError("there was no verdict")


def sleep_until_the_others_have_finished():
    dist.barrier()


def skipping():
    communicator, data = start()
    communicator.all_reduce(data)
    dist.barrier()
    if RANK != 1:
        with rank_1_is_blamed(call=1), communicator.timeout(TIMEOUT):
            communicator.all_reduce(data)
            communicator.synchronize()
    sleep_until_the_others_have_finished()


def closing_early():
    communicator, data = start()
    symmetric = communicator.empty(data.shape, data.dtype).zero_()
    with rank_1_is_blamed(call=3, words="it has closed"), communicator:
        for _ in range(3 if RANK == 1 else 4):
            communicator.all_reduce(symmetric)
        communicator.synchronize()


def captured(calls):
    """What replays them. CPU tensors have no graphs, so there it makes them again."""
    if DEVICE == "cpu":
        return calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph.replay


def sleep_after_replays(*, others_replay):
    communicator, data = start()
    replay = captured(lambda: [communicator.all_reduce(data) for _ in range(CALLS_IN_GRAPH)])
    for _ in range(REPLAYS):
        replay()
    communicator.synchronize()
    dist.barrier()
    if RANK != 1:
        with rank_1_is_blamed(call=REPLAYS * CALLS_IN_GRAPH), communicator.timeout(TIMEOUT):
            replay() if others_replay else communicator.all_reduce(data)
            communicator.synchronize()
    sleep_until_the_others_have_finished()


def missing_a_replay():
    sleep_after_replays(others_replay=True)


def missing_a_call_after_replays():
    sleep_after_replays(others_replay=False)


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if RANK > 0:
        communicator, data = start(group)
    if RANK == 1:
        with rank_1_is_blamed(call=0, words="rank 2"), communicator.timeout(TIMEOUT):
            try:
                communicator.all_reduce(data)
                communicator.synchronize()
            except symheap.HangError as error:
                assert error.verdict.outer_culprits == [2]
                raise
    sleep_until_the_others_have_finished()


def checkpointing():
    """No verdict, although the wait outlasts the deadline that kernels have of their own."""
    communicator, data = start(timeout=TIMEOUT)
    with communicator:
        with communicator.timeout(60):
            time.sleep(TIMEOUT + 3 if RANK == 0 else 0)
            communicator.all_reduce(data.fill_(1))
        communicator.synchronize()
        assert (data == communicator.world_size).all()


if __name__ == "__main__":
    run_named(
        skipping,
        closing_early,
        missing_a_replay,
        missing_a_call_after_replays,
        in_a_subgroup,
        checkpointing,
    )
