"""What the engines' plug-ins share. scripts/test-frameworks tries them in the engines."""

import os
import queue
from contextlib import suppress
from unittest import TestCase, mock

import torch.distributed as dist

import symheap
from symheap._engines.reducer import Reducer

from .rank import PATIENCE, RANK, assert_equal, meet, of_all, values, zeros


def start():
    return Reducer.start(dist.new_group(backend="gloo"), zeros().device)


def check_a_failure_to_start_is_one_warning_on_every_rank():
    with (
        mock.patch.dict(os.environ, SYMHEAP_HEAP_BYTES="1G"),
        TestCase().assertLogs("symheap") as logs,
    ):
        assert start() is None
    (warning,) = logs.output
    assert "keeps its own all-reduce" in warning and "SYMHEAP_HEAP_BYTES: '1G'" in warning


def check_a_verdict_ends_the_process_although_no_call_raises_it():
    reducer, codes = start(), queue.SimpleQueue()
    assert_equal(reducer.all_reduce(values(RANK, 9)), of_all(9).sum(0))
    with mock.patch("os._exit", codes.put), TestCase().assertLogs("symheap") as logs:
        meet()
        with suppress(symheap.HangError):
            reducer.all_reduce(zeros(9 + RANK))
        assert codes.get(timeout=PATIENCE.seconds) == 1
    assert "arguments_differ" in logs.output[0]
    meet()
    reducer.close()
