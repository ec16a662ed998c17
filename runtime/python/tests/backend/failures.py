"""Jobs that go wrong. The culprit only sleeps or leaves: killing it can leave a GPU unusable."""

import socket
from datetime import timedelta
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .groups import TELLS_OF_THE_END
from .rank import DEVICE, PATIENCE, RANK, RANKS, meet, raises, zeros

IS_FATAL = True


def blamed(rank):
    return raises("HangError", rf"rank {rank} \(host {socket.gethostname()}")


def finish(group=None):
    """On a GPU only a later call can raise."""
    dist.barrier(group)


def abort_together():
    """Destroying the group would raise on a rank that has yet to hear the verdict."""
    meet()
    dist.group.WORLD.abort()


def check_a_groups_timeout_names_the_jobs_rank_and_host():
    pair = dist.new_group([1, 2], timeout=timedelta(seconds=2))
    if RANK == 1:
        with blamed(2):
            dist.all_reduce(zeros(9), group=pair)
            finish(pair)
    abort_together()


def check_a_send_that_nobody_receives():
    pair = dist.new_group([0, 2], timeout=timedelta(seconds=2))
    if RANK == 2:
        work = dist.isend(zeros(9), 0, pair)
        with blamed(0):
            work.wait(PATIENCE)
        assert work.is_completed() and not work.is_success()
    abort_together()


def check_sizes_that_differ():
    with raises("HangError", "arguments_differ"):
        dist.all_reduce(zeros(8 if RANK == 1 else 9))
        finish()


def check_ddp_names_the_rank_that_has_run_out_of_batches():
    if not TELLS_OF_THE_END:
        raise SkipTest(f"in PyTorch {torch.__version__}")
    # The rank must not be held up in leaving this one.
    dist.new_group(list(range(RANKS)))
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(DEVICE))
    with blamed(1):
        for _ in range(2 if RANK == 1 else 3):
            model(zeros(2, 4)).sum().backward()
        dist.destroy_process_group() if RANK == 1 else finish()


def check_abort_ends_a_wait():
    if RANK == 0:
        work = dist.all_reduce(zeros(9), async_op=True)
        dist.group.WORLD.abort()
        assert work.is_completed() and not work.is_success()
        with raises("ClosedError", "destroyed"):
            dist.all_reduce(zeros(9))
    abort_together()
