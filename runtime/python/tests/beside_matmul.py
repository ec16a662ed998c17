"""Runs all-reduces beside matmuls on another stream, in many fresh jobs, and counts the clean ones.

PyTorch is imported once, and each job's ranks are forked before anything has touched CUDA. So every
job meets the first use of cuBLAS and the lazy loading of kernels anew. A job follows from its
number. On one GPU, run it under `scripts/shared-gpu -np N`, where N is RANKS times AT_ONCE.
Where each rank gets only a few SMs, MPS itself makes these jobs hang: see mps_blocking.py.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

import symheap

#: A job that has not ended after this many timeouts has hung without a verdict.
JOB_TIMEOUTS = 12


@dataclass
class Mix:
    is_matmul_aside: bool
    is_cublas_warm: bool
    is_symmetric: bool
    pdl: bool
    side_priority: int
    matrix: int
    #: Of each round's all-reduce.
    counts: list

    @staticmethod
    def of(number, rounds):
        draw = random.Random(number)
        return Mix(
            *(draw.random() < share for share in (0.75, 0.5, 0.5, 0.25)),
            side_priority=draw.choice([0, -1]),
            matrix=draw.choice([1024, 2048, 4096, 8192]),
            counts=draw.choices([1 << 10, 1 << 16, 1 << 19, 1 << 22], k=rounds),
        )


def run_rank(rank, ranks, mix, path, timeout):
    faulthandler.register(signal.SIGUSR1)
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    # The simulator only shows that this script works.
    device, shrink = ("cuda", 1) if has_gpu else ("cpu", 64)
    side = torch.cuda.Stream(priority=mix.side_priority) if has_gpu else None
    backend, store = "cuda" if has_gpu else "sim", dist.FileStore(path, ranks)
    options = {"backend": backend, "timeout": timeout, "setup_timeout": JOB_TIMEOUTS * timeout}

    def on_side_stream(is_wanted):
        return torch.cuda.stream(side) if has_gpu and is_wanted else nullcontext()

    with symheap.init(store=store, rank=rank, world_size=ranks, **options) as world:
        most, like = max(mix.counts) // shrink, {"dtype": torch.bfloat16, "device": device}
        data = world.empty(most, torch.bfloat16) if mix.is_symmetric else torch.empty(most, **like)
        matrix = torch.ones([mix.matrix // shrink] * 2, **like)
        product = matrix @ matrix if mix.is_cublas_warm else torch.empty_like(matrix)
        wrong = torch.zeros((), dtype=torch.int64, device=device)
        if has_gpu:
            torch.cuda.synchronize()
        # A verdict is raised by a later call, so its traceback would not show where the rank stood.
        faulthandler.dump_traceback_later(0.8 * timeout)
        for turn, count in enumerate(mix.counts):
            part, value = data[: count // shrink], turn % 8 + 1
            # Ranks differ in the order, so that one's kernel waits while another's matmul runs.
            for is_matmul in [True, False] if (turn + rank) % 2 else [False, True]:
                with on_side_stream(is_matmul == mix.is_matmul_aside):
                    if is_matmul:
                        torch.mm(matrix, matrix, out=product)
                    else:
                        world.all_reduce(part.fill_(value), pdl=mix.pdl)
                        wrong += (part != value * ranks).sum()
        world.synchronize(side)
        world.synchronize()
        faulthandler.cancel_dump_traceback_later()
        assert wrong == 0, f"{wrong} elements of the sums are wrong"
        assert (product == len(matrix)).all(), "the product is wrong"


def run_together(numbers, given):
    """Gives the numbers of the jobs that failed."""
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        started = [
            (number, fork(target=run_rank, args=(rank, given.ranks, mix, path, given.timeout)))
            for number in numbers
            for mix, path in [(Mix.of(number, given.rounds), f"{folder}/{number}")]
            for rank in range(given.ranks)
        ]
        for _, process in started:
            process.start()
        deadline = time.monotonic() + JOB_TIMEOUTS * given.timeout
        for _, process in started:
            process.join(max(0, deadline - time.monotonic()))
        for number, process in started:
            if process.is_alive():
                print(f"job {number} has hung in process {process.pid}", flush=True)
                # It shows its stacks, and then leaves as after Ctrl-C, which ends its kernels.
                for sent in (signal.SIGUSR1, signal.SIGINT):
                    os.kill(process.pid, sent)
        return sorted({number for number, process in started if process.exitcode != 0})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="?", default=4)
    parser.add_argument("--first", type=int, default=0, help="the first job's number")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--at-once", type=int, default=1, help="jobs that run side by side")
    parser.add_argument("--rounds", type=int, default=40, help="all-reduces and matmuls in a job")
    parser.add_argument("--seconds", type=float, default=450, help="no job starts after these")
    parser.add_argument("--timeout", type=float, default=5, help="of a call, in seconds")
    given, began = parser.parse_args(), time.monotonic()
    numbers, failed = range(given.first, given.first + given.jobs), []
    while numbers and time.monotonic() - began < given.seconds:
        now, numbers = numbers[: given.at_once], numbers[given.at_once :]
        failed += run_together(now, given)
    clean = given.jobs - len(numbers) - len(failed)
    for number in failed:
        print(f"job {number} FAILED: {Mix.of(number, given.rounds)}")
    print(f"{clean} of {given.jobs} jobs ran clean, in {time.monotonic() - began:.0f} s")
    if numbers:
        print(f"NOT RUN: the jobs from --first {numbers[0]}")
    return clean != given.jobs


if __name__ == "__main__":
    sys.exit(main())
