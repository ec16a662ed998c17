"""Groups of the back end in a world that has another."""

from datetime import timedelta

import torch.distributed as dist

from .groups import assert_sums
from .rank import RANK, meet, raises, zeros

WORLD = "gloo"


def check_the_first_group_starts_a_job_whose_verdicts_give_the_worlds_numbers():
    first = dist.new_group([1, 2], backend="symheap")
    inner = dist.new_group([1, 2], timedelta(seconds=2), "symheap")
    if RANK > 0:
        assert_sums(first, [1, 2])
    meet()
    if RANK == 1:
        with raises("HangError", "rank 2 of the whole job"):
            dist.all_reduce(zeros(9), group=inner)
            dist.barrier(inner)
    meet()
    if RANK > 0:
        first.abort()
